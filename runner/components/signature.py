"""Reading a constructor's signature and docstring: parameters, types, defaults and help."""

import ast
import dataclasses
import inspect
import re
import sys
import textwrap
import typing
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import docstring_parser

from runner.compat import parameter_aliases
from runner.components import records, values
from runner.components.nested import NestedType, nested_type_of
from runner.components.values import ValueType, type_of_annotation, type_of_default
from runner.introspection import signature_of

REQUIRED: Any = inspect.Parameter.empty
# What a module may have imported only for type checkers.
_USUAL_NAMES = {**vars(typing), **vars(abc), "Path": Path}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Parameter:
    """A constructor parameter. With neither a `type` nor a `nested` type, it gets no flag.

    Args:
        type: The parser of its flag, if it takes a plain value.
        nested: What it takes otherwise, such as a dataclass or a module.
        type_name: Its type as text, for `--help`.
        may_omit: Whether it can be left out although it has no default.
        is_from_run: Whether the run gives its value, such as `num_classes`, unless a flag does.
    """

    name: str
    type: ValueType | None
    default: Any = REQUIRED
    help: str = ""
    positional_only: bool = False
    nested: NestedType | None = None
    type_name: str = ""
    may_omit: bool = False
    is_from_run: bool = False


def parameters_of(factory: Callable[..., Any]) -> Mapping[str, Parameter]:
    """Return the parameters of a class's constructor, or of a function, by name."""
    is_code = inspect.isclass(factory) or inspect.isroutine(factory)
    if not is_code:
        return _read_parameters.__wrapped__(factory)  # The cache would keep the object alive.
    return _read_parameters(factory)


@cache
def _read_parameters(factory: Callable[..., Any]) -> dict[str, Parameter]:
    helps = records.field_descriptions(factory) | _parameter_help(factory)
    parameters: dict[str, Parameter] = {}
    for function, declared in _declared_parameters(factory):
        name, default = declared.name, records.field_default(factory, declared)
        parameter = dataclasses.replace(
            parameter_from(name, _resolved(declared.annotation, function), default),
            help=helps.get(name, ""),
            positional_only=declared.kind is declared.POSITIONAL_ONLY,
            may_omit=records.may_omit(factory, name),
        )
        parameters.setdefault(name, parameter)  # a subclass's comes first
    return parameters


def parameter_from(name: str, annotation: Any, default: Any = REQUIRED) -> Parameter:
    """Make a parameter from its annotation or, if it has none, from its default."""
    if annotation is inspect.Parameter.empty:
        value_type = values.ANYTHING if default is REQUIRED else type_of_default(default)
        type_name = type(default).__name__
    else:
        type_name = re.sub(r"\w+\.", "", inspect.formatannotation(annotation))
        if default is None and annotation is not Any:
            annotation = typing.Optional[annotation]  # noqa: UP045 (not every annotation has `|`)
        value_type = type_of_annotation(annotation)
        kinds = value_type.metavar.split("|") if value_type else []
        if "name_or_" in name and "TEXT" in kinds and "PATH" in kinds:
            value_type = values.union([values.NONE, values.PATH_OR_NAME])
    nested = nested_type_of(annotation, default, name)
    if value_type and not (nested and value_type.is_mapping):
        return Parameter(name, value_type, default)
    return Parameter(name, None, default, nested=nested, type_name=type_name)


def takes_any_keyword(factory: Callable[..., Any]) -> bool:
    """Tell whether a constructor reads a `**kwargs`, other than to pass it to a parent class."""
    for function in _constructors(factory):
        declared = signature_of(function).parameters.values()
        name = next((each.name for each in declared if each.kind is each.VAR_KEYWORD), None)
        if name is None or function.__module__.startswith(("torch.", "typing")):
            return False
        tree = _syntax_tree(function)
        if tree is None:
            return True
        calls = filter(_is_parent_call, ast.walk(tree)) if inspect.isclass(factory) else []
        passed_on = sum(_count_uses(name, call) for call in calls)
        if _count_uses(name, tree) > passed_on:
            return True
        if not passed_on:
            return False
    return False


def return_type_of(function: Callable[..., Any]) -> Any:
    """Return a function's return annotation, or None if it has none."""
    annotation = _resolved(signature_of(function).return_annotation, function)
    return None if annotation is inspect.Parameter.empty else annotation


def aliases_of(factory: Callable[..., Any], prefix: str = "") -> dict[str, str]:
    """Map the other spellings of a factory's flags to its own. See `runner.renamed`."""
    aliases = parameter_aliases(factory, parameters_of(factory))
    return {prefix + alias: prefix + name for alias, name in aliases.items()}


def variadic_of(function: Callable[..., Any]) -> Parameter | None:
    """Return a function's `*args` parameter, with the type of one of its values."""
    for declared in signature_of(function).parameters.values():
        if declared.kind is declared.VAR_POSITIONAL:
            value_type = parameter_from(
                declared.name, _resolved(declared.annotation, function)
            ).type
            helps = {name.lstrip("*"): text for name, text in _parameter_help(function).items()}
            return Parameter(declared.name, value_type, help=helps.get(declared.name, ""))
    return None


def summary_of(factory: Callable[..., Any]) -> str:
    """Return the first paragraph of the factory's own docstring."""
    return _as_plain_text(inspect.cleandoc(factory.__doc__ or "").split("\n\n")[0])


def _declared_parameters(
    factory: Callable[..., Any],
) -> Iterator[tuple[Callable[..., Any], inspect.Parameter]]:
    """Yield the factory's own parameters, then those that `**kwargs` passes to a parent class."""
    if (fields := records.declared_fields(factory)) is not None:
        yield from ((factory, field) for field in fields)
        return
    fixed_names: set[str] = set()
    fixed_positions = 0
    for function in _constructors(factory):
        declared = list(signature_of(function).parameters.values())
        declared = declared[1:] if inspect.isclass(factory) else declared  # self
        named = [parameter for parameter in declared if parameter.kind not in _VARIADIC]
        for parameter in named[fixed_positions:]:
            if parameter.name not in fixed_names:
                yield function, parameter
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared):
            return
        fixed_positions, keywords = _passed_to_parent(function)
        new_names = getattr(factory, "renamed_parameters", {})
        fixed_names |= keywords | {new_names.get(keyword, keyword) for keyword in keywords}


def _constructors(factory: Callable[..., Any]) -> list[Callable[..., Any]]:
    """List the functions that take a factory's arguments: for a class, its own and its parents'."""
    if inspect.isbuiltin(factory):  # It has no signature to read.
        return []
    if not inspect.isclass(factory):
        return [factory]
    constructors = []
    for base in factory.__mro__:
        new = getattr(vars(base).get("__new__"), "__func__", None)
        if inspect.isfunction(vars(base).get("__init__")):
            constructors.append(vars(base)["__init__"])
        elif inspect.isfunction(new) and new.__code__.co_argcount > 1:  # It picks a subclass.
            constructors.append(new)
    return constructors


def _passed_to_parent(constructor: Callable[..., Any]) -> tuple[int, set[str]]:
    """Return the positional count and the keywords in a constructor's `super().__init__` call."""
    tree = _syntax_tree(constructor)
    for node in ast.walk(tree) if tree else ():
        match node:
            case ast.Call(func=ast.Attribute(attr="__init__", value=parent)):
                positions = sum(not isinstance(argument, ast.Starred) for argument in node.args)
                passes_self = not isinstance(parent, ast.Call)  # Parent.__init__(self, ...)
                keywords = {keyword.arg for keyword in node.keywords if keyword.arg}
                return max(positions - passes_self, 0), keywords
    return 0, set()


def _syntax_tree(function: Callable[..., Any]) -> ast.AST | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return None


def _is_parent_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "__init__"


def _count_uses(name: str, tree: ast.AST) -> int:
    return sum(isinstance(node, ast.Name) and node.id == name for node in ast.walk(tree))


def _resolved(annotation: Any, function: Callable[..., Any]) -> Any:
    """Evaluate one annotation at a time, so that a name that is missing spoils no other."""
    if annotation is inspect.Parameter.empty:
        return annotation

    def holder() -> None: ...  # get_type_hints takes a function

    holder.__annotations__ = {"value": annotation}
    names = _USUAL_NAMES | vars(sys.modules.get(function.__module__, typing))
    names |= getattr(inspect.unwrap(function), "__globals__", {})
    try:
        return typing.get_type_hints(holder, names, include_extras=True)["value"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return inspect.Parameter.empty


def _parameter_help(factory: Callable[..., Any]) -> dict[str, str]:
    owners = factory.__mro__ if inspect.isclass(factory) else [factory]
    helps: dict[str, str] = {}
    for owner in owners:
        for documented in (getattr(owner, "__dict__", {}).get("__init__"), owner):
            text = documented.__doc__ if documented else None
            for entry in docstring_parser.parse(text or "").params:
                helps.setdefault(entry.arg_name, _as_plain_text(entry.description or ""))
    return helps


def _as_plain_text(text: str) -> str:
    """Flatten docstring text to one line, without Sphinx roles and "(default: ...)" remarks."""
    text = re.sub(r"(?i):\w+:(?=`)|<\w+>(?=`)|\s*\(default: (?:[^()]|\([^()]*\))*\)", "", text)
    return " ".join(text.replace("`_", "").replace("`", "").split())
