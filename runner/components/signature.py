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
from runner.components import values
from runner.components.values import ValueType, type_of_annotation, type_of_default
from runner.introspection import signature_of

REQUIRED: Any = inspect.Parameter.empty
# What a module may have imported only for type checkers.
_USUAL_NAMES = {**vars(typing), **vars(abc), "Path": Path}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Parameter:
    """A constructor parameter. Its `type` is None if it cannot be set with a flag."""

    name: str
    type: ValueType | None
    default: Any = REQUIRED
    help: str = ""
    positional_only: bool = False


def parameters_of(factory: Callable[..., Any]) -> Mapping[str, Parameter]:
    """Return the parameters of a class's constructor, or of a function, by name."""
    return _read_parameters(factory)  # mypy refuses to pass a class to a cached function


@cache
def _read_parameters(factory: Callable[..., Any]) -> dict[str, Parameter]:
    helps = _parameter_help(factory)
    parameters: dict[str, Parameter] = {}
    for function, declared in _declared_parameters(factory):
        name, default = declared.name, _default_of(factory, declared)
        value_type = _type_of(declared.annotation, default, function)
        positional_only = declared.kind is declared.POSITIONAL_ONLY
        parameter = Parameter(name, value_type, default, helps.get(name, ""), positional_only)
        parameters.setdefault(name, parameter)  # a subclass's comes first
    return parameters


def aliases_of(factory: Callable[..., Any], prefix: str = "") -> dict[str, str]:
    """Map the other spellings of a factory's flags to its own. See `runner.renamed`."""
    aliases = parameter_aliases(factory, parameters_of(factory))
    return {prefix + alias: prefix + name for alias, name in aliases.items()}


def variadic_of(function: Callable[..., Any]) -> Parameter | None:
    """Return a function's `*args` parameter, with the type of one of its values."""
    for declared in signature_of(function).parameters.values():
        if declared.kind is declared.VAR_POSITIONAL:
            value_type = _type_of(declared.annotation, REQUIRED, function)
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
    if not inspect.isclass(factory):
        return [factory]
    constructors = [vars(base).get("__init__") for base in factory.__mro__]
    return [constructor for constructor in constructors if inspect.isfunction(constructor)]


def _passed_to_parent(constructor: Callable[..., Any]) -> tuple[int, set[str]]:
    """Return the positional count and the keywords in a constructor's `super().__init__` call."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(constructor)))
    except (OSError, TypeError, SyntaxError):
        return 0, set()
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Attribute(attr="__init__", value=parent)):
                positions = sum(not isinstance(argument, ast.Starred) for argument in node.args)
                passes_self = not isinstance(parent, ast.Call)  # Parent.__init__(self, ...)
                keywords = {keyword.arg for keyword in node.keywords if keyword.arg}
                return max(positions - passes_self, 0), keywords
    return 0, set()


def _default_of(factory: Callable[..., Any], declared: inspect.Parameter) -> Any:
    if dataclasses.is_dataclass(factory):
        for field in dataclasses.fields(factory):
            if field.name == declared.name and field.default_factory is not dataclasses.MISSING:
                return field.default_factory()
    return declared.default


def _type_of(annotation: Any, default: Any, function: Callable[..., Any]) -> ValueType | None:
    annotation = _resolved(annotation, function)
    if annotation is inspect.Parameter.empty:
        return values.ANYTHING if default is REQUIRED else type_of_default(default)
    if default is None and annotation is not Any:
        annotation = typing.Optional[annotation]  # noqa: UP045 (not every annotation has `|`)
    return type_of_annotation(annotation)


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
        for documented in (vars(owner).get("__init__"), owner):
            text = documented.__doc__ if documented else None
            for entry in docstring_parser.parse(text or "").params:
                helps.setdefault(entry.arg_name, _as_plain_text(entry.description or ""))
    return helps


def _as_plain_text(text: str) -> str:
    """Flatten docstring text to one line, without Sphinx roles and "(default: ...)" remarks."""
    text = re.sub(r"(?i):\w+:(?=`)|<\w+>(?=`)|\s*\(default: (?:[^()]|\([^()]*\))*\)", "", text)
    return " ".join(text.replace("`_", "").replace("`", "").split())
