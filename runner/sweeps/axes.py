"""Parsing of `--vary FLAG=SPEC` into an axis of a sweep: a list of values, or a numeric range."""

import json
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from runner.components.text import Words, to_plain
from runner.components.values import ValueType
from runner.config.options import ALIASES
from runner.errors import UserError, error_context

MAX_POINTS = 100_000
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"\s*({_NUMBER})\s*\.\.\s*({_NUMBER})\s*((?::[^:]*)*)")
_MISTYPED_RANGE = re.compile(rf"{_NUMBER}(:|\.\.|-){_NUMBER}([:,].*)?|{_NUMBER}\.\.+|\.\.{_NUMBER}")
_ITEM = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|\[([^][]*)]|\(([^()]*)\)|([^,]*))\s*(,|\Z)""")
_USAGE = "write FLAG=A,B,C or FLAG=LOW..HIGH"


@dataclass(frozen=True)
class Choices:
    """A varied flag with a list of values, as in `--vary FLAG=A,B,C`."""

    flag: str
    values: tuple[Any, ...]

    def with_type(self, value_type: ValueType) -> "Choices":
        """Return a copy with the values parsed as the flag's type, and without duplicates."""
        read = [to_plain(value_type.read_given(raw, f"--vary {self.flag}")) for raw in self.values]
        return replace(self, values=tuple({json_key(value): value for value in read}.values()))

    def __contains__(self, value: Any) -> bool:
        return json_key(value) in map(json_key, self.values)


@dataclass(frozen=True)
class Range:
    """A varied flag with a numeric range from `low` to `high`, both included."""

    flag: str
    low: float
    high: float
    is_log: bool = False
    points: int | None = None  # how many evenly spaced values a grid takes
    gain: float = 1.0  # scales the mutations of --sampler evolve
    is_int: bool = False

    def with_type(self, value_type: ValueType) -> "Range":
        """Return a copy with both ends parsed as the flag's type. Two ints give an int range."""
        context = f"--vary {self.flag}"
        ends = [value_type.read_given(end, context) for end in (self.low, self.high)]
        if not all(map(is_number, ends)):
            raise UserError(f"{context}: a range needs a flag that takes one number; list values")
        return replace(self, low=ends[0], high=ends[1], is_int={*map(type, ends)} == {int})

    def __contains__(self, value: Any) -> bool:
        return is_number(value) and self.low <= value <= self.high

    @property
    def values(self) -> tuple[float, ...]:
        """The values that a grid search takes from the range."""
        if self.points:
            inner = [self.interpolate(i / (self.points - 1)) for i in range(1, self.points - 1)]
            return tuple(dict.fromkeys([self.nearest(self.low), *inner, self.nearest(self.high)]))
        if self.is_int and self.high - self.low < MAX_POINTS:
            return tuple(range(int(self.low), int(self.high) + 1))
        raise UserError(f"--vary {self.flag}: a grid needs a number of points, as in LOW..HIGH:5")

    def interpolate(self, fraction: float) -> float:
        if self.is_log:
            return self.nearest(self.low ** (1 - fraction) * self.high**fraction)
        return self.nearest(self.low * (1 - fraction) + self.high * fraction)

    def nearest(self, value: float) -> float:
        """Clip a value to the range, and round it to about a thousandth of the range's width."""
        if self.is_int:
            return min(max(round(value), int(self.low)), int(self.high))
        if self.low < value < self.high:
            narrowness = max(abs(self.low), abs(self.high)) / (self.high - self.low)
            value = float(f"{value:.{4 + max(round(math.log10(narrowness)), 0)}g}")
        return float(min(max(value, self.low), self.high))


Axis = Choices | Range


def is_number(value: Any) -> bool:
    return type(value) in (int, float)  # isinstance would let a bool pass


def json_key(value: Any) -> str:
    """Return a hashable key for a JSON-like value. Unlike `==`, it tells True from 1."""
    return json.dumps(value, sort_keys=True)


def parse_axis(word: str) -> Axis:
    """Parse one argument of --vary. Its values get their type later, from `with_type`."""
    name, equals, spec = word.partition("=")
    flag = name.strip().removeprefix("--").replace("-", "_")
    flag = ALIASES.get(f"--{flag}", flag)
    if not (equals and flag.isidentifier()):
        raise UserError(f"--vary {word[:80]}: {_USAGE}, in quotes if there are spaces")
    with error_context(f"--vary {flag}"):
        if match := _RANGE.fullmatch(spec):
            return _parse_range(flag, *match.groups())
        if _MISTYPED_RANGE.fullmatch(spec):
            raise UserError("a range is LOW..HIGH, optionally followed by :log or :POINTS")
        return Choices(flag, _parse_list(spec))


def _parse_range(flag: str, first: str, last: str, options: str) -> Range:
    low, high = (int(x) if re.fullmatch(r"[-+]?\d{1,18}", x) else float(x) for x in (first, last))
    if not low < high or not math.isfinite(high - low):
        raise UserError(f"a range goes from a lower finite number to a higher; got {first}..{last}")
    axis = Range(flag, low, high)
    for option in map(str.strip, options.lower().split(":")[1:]):
        if option in ("log", "linear"):
            axis = replace(axis, is_log=option == "log")
        elif re.fullmatch(r"\d{1,9}", option) and 2 <= int(option) <= MAX_POINTS:
            axis = replace(axis, points=int(option))
        elif re.fullmatch(rf"gain={_NUMBER}", option) and 0 <= float(option[5:]) <= 100:
            axis = replace(axis, gain=float(option[5:]))
        else:
            raise UserError(
                f"a range may be followed by :log, :POINTS (2 to {MAX_POINTS:,}) and :gain=G "
                f"(0 to 100); got :{option[:40]}"
            )
    if axis.is_log and low <= 0:
        raise UserError("a logarithmic range must start above 0")
    return axis


def _parse_list(text: str) -> tuple[Words, ...]:
    """Split a --vary list at commas. Brackets group one value's words; quotes protect commas."""
    items = []
    for match in _ITEM.finditer(text):  # the pattern matches anywhere, so no text is skipped
        double, single, square, rounded, plain, comma = match.groups()
        if plain is None:
            inner = square if rounded is None else rounded
            words = [double or single or ""] if inner is None else inner.replace(",", " ").split()
        elif not plain.strip():
            raise UserError(f"a value is missing; {_USAGE}, with no space after a comma")
        elif plain.lstrip()[0] in "[(\"'":
            raise UserError(f"{plain.strip()[:40]} opens a bracket or a quote that does not end it")
        else:
            words = [plain.strip()]
        items.append(Words(words))
        if not comma:
            break
    return tuple(items)
