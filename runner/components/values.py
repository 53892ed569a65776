"""Parsing flag values from text, with one rule for each type annotation.

`read` takes a word, a list of words, or a value that is typed already (from a checkpoint), and
raises ValueError if it is not what `expected` describes.
"""

import math
import os
import re
import types
import typing
from collections import abc
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from runner.components.text import Url, Words, is_plain, to_plain, to_text
from runner.errors import UserError

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Rule:
    """A condition on a flag's value, as in `Annotated[int, Rule("even", is_even)]`."""

    #: What the value must be, for error messages, such as "at least 1".
    description: str
    #: Tells whether a value is allowed.
    holds: Callable[[Any], bool]


def at_least(low: float) -> Rule:
    """Require a flag's value to be at least `low`, as in `Annotated[int, at_least(1)]`."""
    return Rule(f"at least {low}", lambda value: value >= low)


def between(low: float, high: float) -> Rule:
    """Require a flag's value to be from `low` to `high`, both included."""
    return Rule(f"from {low} to {high}", lambda value: low <= value <= high)


@dataclass(frozen=True)
class ValueType:
    """A parser for one type of flag value.

    Args:
        metavar: Its short name in `--help`.
        expected: Its description in an error.
        read: The conversion.
        rank: A union tries its members from the lowest rank up, so that the strictest wins.
        is_switch: Whether the flag alone means true.
        is_mapping: Whether it reads a dict.
    """

    metavar: str
    expected: str
    read: Callable[[Any], Any]
    rank: int
    is_switch: bool = False
    is_mapping: bool = False

    def read_given(self, raw: Any, context: str) -> Any:
        """Parse a flag's value, or raise a `UserError` that starts with `context`."""
        bare = isinstance(raw, Words) and not raw
        if bare and self.is_switch:
            return True
        try:
            return self.read(raw)
        except ValueError:
            got = "nothing" if bare or raw is None else to_text(raw)[:200]
            raise UserError(f"{context}: expected {self.expected}; got {got}") from None


def _scalar(metavar: str, expected: str, read: Callable[[Any], Any], rank: int) -> ValueType:
    def read_one(raw: Any) -> Any:
        if isinstance(raw, list | tuple):
            (raw,) = raw  # a ValueError unless there is exactly one
        return read(raw)

    return ValueType(metavar, expected, read_one, rank, is_switch=read is _read_bool)


def _read_none(raw: Any) -> None:
    if raw is not None and str(raw).lower() not in ("none", "null", ""):
        raise ValueError(raw)


def _read_bool(raw: Any) -> bool:
    if str(raw).lower() not in _TRUTH:
        raise ValueError(raw)
    return _TRUTH[str(raw).lower()]


def _read_bare(raw: Any) -> bool | None:
    if str(raw).isdecimal():  # a folder may well be called 1
        raise ValueError(raw)
    return _read_bool(raw) or None


def _read_float(raw: Any) -> float:
    number = float(str(raw))
    if math.isnan(number):
        raise ValueError(raw)
    return number


def _read_plain_int(raw: Any) -> int:
    return int(str(raw))


def _read_int(raw: Any) -> int:
    try:
        return _read_plain_int(raw)
    except ValueError:
        number = _read_float(raw)  # 1e6 steps
        if not number.is_integer():
            raise
        return int(number)


def _read_text(raw: Any) -> str:
    if not (isinstance(raw, str) or type(raw) in (int, float)):  # JSON's 2024 is a name too.
        raise ValueError(raw)
    return str(raw)


def _read_path(raw: Any) -> Path:
    text = str(raw) if isinstance(raw, PurePath) else _read_text(raw)
    if not text or "\0" in text:  # an unset shell variable must not mean the working directory
        raise ValueError(raw)
    try:
        return Path(text).expanduser()  # the shell leaves the ~ in --flag=~/data alone
    except RuntimeError:
        return Path(text)


def _read_path_or_name(raw: Any) -> Path | str:
    path = _read_path(raw)
    return path if os.path.exists(path) else str(raw)  # noqa: PTH110 (Path's raises at long names)


def _read_url(raw: Any) -> Url:
    # fsspec chains file systems with `::`. One letter is a drive.
    if not (isinstance(raw, str) and re.fullmatch(r"(?i)[a-z][\w+.-]+(::[\w+.-]+)*://.+", raw)):
        raise ValueError(raw)
    return Url(raw)


NONE = _scalar("none", "none", _read_none, rank=0)
URL = _scalar("URL", "a URL such as s3://bucket/run or file:///folder", _read_url, rank=1)
INT = _scalar("INT", "a whole number", _read_int, rank=2)
FLOAT = _scalar("FLOAT", "a number", _read_float, rank=3)
BOOL = _scalar("BOOL", "true or false", _read_bool, rank=4)
PATH = _scalar("PATH", "a path", _read_path, rank=5)
TEXT = _scalar("TEXT", "one word or quoted text", _read_text, rank=6)
_PLAIN_INT = _scalar("INT", "a whole number", _read_plain_int, rank=2)
#: For a parameter such as `model_name_or_path`, where a name on a hub has to stay text.
PATH_OR_NAME = _scalar("PATH", "a path or a name", _read_path_or_name, rank=5)
_SEQUENCE_RANK = 7


def one_of(values: Sequence[Any]) -> ValueType:
    """Make the type for a Literal's values, or for an Enum's members by name or by value."""
    spellings = {str(value.value): value for value in values if isinstance(value, Enum)}
    names = {str(to_plain(value)): value for value in values}
    spellings |= names
    any_case = {spelling.lower(): value for spelling, value in spellings.items()}

    def read(raw: Any) -> Any:
        word = str(to_plain(raw))
        if word.lower() not in any_case:
            raise ValueError(raw)
        return spellings.get(word, any_case[word.lower()])

    if list(names) == ["True"]:  # `Literal[True] | Path`: the flag alone, or with a path
        return replace(_scalar("", "nothing", _read_bare, rank=1), is_switch=True)
    expected = f"one of {', '.join(names)}" if len(names) > 1 else "".join(names)
    return _scalar("{" + ",".join(names) + "}", expected, read, rank=1)


def union(members: Sequence[ValueType]) -> ValueType:
    if INT in members and FLOAT in members:  # there "2.0" is meant as a float
        members = [_PLAIN_INT if member is INT else member for member in members]
    ranked = sorted(members, key=lambda member: member.rank)

    def read(raw: Any) -> Any:
        # A list of one that is typed already stays a list; one word prefers a single value.
        typed_list = isinstance(raw, list | tuple) and not isinstance(raw, Words)
        for member in sorted(ranked, key=lambda m: typed_list and m.rank != _SEQUENCE_RANK):
            with suppress(ValueError):
                return member.read(raw)
        raise ValueError(raw)

    return ValueType(
        metavar="|".join(member.metavar for member in members if member.metavar),
        expected=" or ".join(member.expected for member in members),
        read=read,
        rank=ranked[-1].rank,
        is_switch=any(member.is_switch for member in members),
        is_mapping=any(member.is_mapping for member in members),
    )


def fixed_tuple(elements: Sequence[ValueType]) -> ValueType:
    def read(raw: Any) -> tuple[Any, ...]:
        items = _items(raw, elements)
        return tuple(element.read(item) for element, item in zip(elements, items, strict=True))

    kinds = list(dict.fromkeys(element.expected for element in elements))
    each = f"each {kinds[0]}" if len(kinds) == 1 else "; ".join(e.expected for e in elements)
    metavar = " ".join(element.metavar for element in elements)
    return ValueType(metavar, f"{len(elements)} values ({each})", read, _SEQUENCE_RANK)


def sequence(element: ValueType, container: type) -> ValueType:
    def read(raw: Any) -> Any:
        nested = element.rank == _SEQUENCE_RANK and element is not ANYTHING
        if raw is None:  # a key with nothing after it
            return container()
        items = raw if nested and isinstance(raw, list | tuple) else _items(raw, [element])
        return container(element.read(item) for item in items)

    expected = f"any number of values (each {element.expected})"
    return ValueType(f"[{element.metavar} ...]", expected, read, _SEQUENCE_RANK)


def mapping(key: ValueType, value: ValueType) -> ValueType:
    def read(raw: Any) -> dict[Any, Any]:
        if isinstance(raw, Mapping):
            pairs = list(raw.items())
        else:
            words = [] if raw is None else _items(raw, [TEXT])
            pairs = [tuple(str(word).split("=", 1)) for word in words]
        entries = {key.read(name): value.read(item) for name, item in pairs}
        if len(entries) < len(pairs):
            raise ValueError(raw)
        return entries

    expected = f"KEY=VALUE pairs with different keys (each value {value.expected})"
    return ValueType(f"[KEY={value.metavar} ...]", expected, read, _SEQUENCE_RANK, is_mapping=True)


def _items(raw: Any, elements: Sequence[ValueType]) -> Sequence[Any]:
    """Split a sequence's raw value into items. For numbers, `(0.9, 0.99)` is like `0.9 0.99`."""
    if raw is None:
        raise ValueError(raw)
    if not isinstance(raw, str | Words):
        return raw if isinstance(raw, list | tuple) else [raw]
    words = [raw] if isinstance(raw, str) else raw
    if any(element.rank >= PATH.rank for element in elements):
        return words
    return " ".join(words).strip("()[] ").replace(",", " ").split()


def with_rule(inner: ValueType, rule: Rule) -> ValueType:
    def read(raw: Any) -> Any:
        value = inner.read(raw)
        if value is not None and not rule.holds(value):
            raise ValueError(raw)
        return value

    return replace(inner, expected=f"{inner.expected}, {rule.description}", read=read)


def _read_anything(raw: Any) -> Any:
    if isinstance(raw, Mapping):
        return {key: _read_anything(item) for key, item in raw.items()}
    is_list = len(raw) > 1 if isinstance(raw, Words) else isinstance(raw, list | tuple)
    if is_list:
        return [_read_anything(item) for item in raw]
    return _GUESS.read(raw)


_GUESS = union([NONE, INT, FLOAT, one_of([True, False]), TEXT])
#: An unannotated int default takes 0.5 too.
NUMBER = _scalar("NUMBER", "a number", union([INT, FLOAT]).read, rank=3)
#: The type of a parameter that has neither an annotation nor a telling default.
ANYTHING = ValueType("VALUE", "a value", _read_anything, _SEQUENCE_RANK)


_SIMPLE = {type(None): NONE, Any: ANYTHING, bool: BOOL, int: INT, float: FLOAT, str: TEXT, Url: URL}
LIST_LIKE = (list, abc.Sequence, abc.MutableSequence, abc.Iterable, abc.Collection)
_DICT_LIKE = (dict, abc.Mapping, abc.MutableMapping)
#: Annotations that only add a remark to their first argument.
WRAPPERS = (Annotated, typing.Required, typing.NotRequired)


def type_of_annotation(annotation: Any) -> ValueType | None:
    """Return the value type for an annotation, or None if no flag can set it, as for a tensor."""
    origin = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if annotation is None:
        return NONE
    if origin in WRAPPERS:
        inner = type_of_annotation(arguments[0])
        for rule in arguments[1:]:
            if inner and isinstance(rule, Rule):
                inner = with_rule(inner, rule)
        return inner
    if origin is Literal:
        return one_of(arguments)
    if origin in (typing.Union, types.UnionType):
        members = list(dict.fromkeys(filter(None, map(type_of_annotation, arguments))))
        if members in ([], [NONE]):
            return None
        return members[0] if len(members) == 1 else union(members)
    if origin is tuple and arguments and arguments[-1] is not Ellipsis:
        elements = [element for element in map(type_of_annotation, arguments) if element]
        return fixed_tuple(elements) if len(elements) == len(arguments) else None
    if origin is tuple or origin in LIST_LIKE:
        element = type_of_annotation(arguments[0]) if arguments else ANYTHING
        return element and sequence(element, tuple if origin is tuple else list)
    if origin in _DICT_LIKE:
        key, value = map(type_of_annotation, arguments or (str, Any))
        if key and value and (key is ANYTHING or key.rank < _SEQUENCE_RANK):
            return mapping(key, value)
    if not isinstance(origin, type):
        return None
    if issubclass(origin, Enum):
        return one_of(list(origin))
    if issubclass(origin, PurePath | os.PathLike):
        return PATH
    return _SIMPLE.get(origin)


def type_of_default(default: Any) -> ValueType | None:
    """Infer the value type of a parameter without an annotation from its default."""
    if default is None:
        return ANYTHING
    if type(default) is int:
        return NUMBER
    if not is_plain(default):
        return None
    if type(default) not in (list, tuple):
        return type_of_annotation(type(default))
    elements = {type_of_default(item) for item in default}
    if None in elements:
        return None
    element = elements.pop() if len(elements) == 1 else None
    return sequence(element or ANYTHING, type(default))
