"""A factory's parameters, with their types, defaults and help."""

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
from runner.components.annotations import type_of_annotation, type_of_default
from runner.components.values import ValueType
from runner.console import warn
from runner.introspection import signature_of

REQUIRED: Any = inspect.Parameter.empty
# What a module may have imported only for type checkers.
_USUAL_NAMES = {**vars(typing), **vars(abc), "Path": Path}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Parameter:
    """One parameter. Its `type` is None where no text can stand for its value."""

    name: str
    type: ValueType | None
    default: Any = REQUIRED
    help: str = ""
    positional_only: bool = False


def parameters_of(factory: Callable[..., Any]) -> Mapping[str, Parameter]:
    return _read_parameters(factory)


@cache
def _read_parameters(factory: Callable[..., Any]) -> dict[str, Parameter]:
    helps = _parameter_help(factory)
    parameters: dict[str, Parameter] = {}
    for function, declared in _declared_parameters(factory):
        default = _default_of(factory, declared)
        parameters.setdefault(
            declared.name,
            Parameter(
                name=declared.name,
                type=_type_of(declared.annotation, default, function),
                default=default,
                help=helps.get(declared.name, ""),
                positional_only=declared.kind is declared.POSITIONAL_ONLY,
            ),
        )
    return parameters


def aliases_of(factory: Callable[..., Any], prefix: str = "") -> dict[str, str]:
    """Map the other spellings of a factory's flags to its own. See `runner.renamed`."""
    aliases = parameter_aliases(factory, parameters_of(factory))
    return {prefix + alias: prefix + name for alias, name in aliases.items()}


def variadic_of(function: Callable[..., Any]) -> Parameter | None:
    """A function's `*rest`, with the type of one of its values."""
    for declared in signature_of(function).parameters.values():
        if declared.kind is declared.VAR_POSITIONAL:
            value_type = _type_of(declared.annotation, REQUIRED, function)
            helps = {name.lstrip("*"): text for name, text in _parameter_help(function).items()}
            return Parameter(declared.name, value_type, help=helps.get(declared.name, ""))
    return None


def takes_flownet2_args(factory: Callable[..., Any]) -> bool:
    """Whether its first parameter is flownet2-pytorch's `args`, and not a flag of that name."""
    first = next(iter(parameters_of(factory).values()), None)
    if first is None or first.name != "args":
        return False
    return first.type in (None, values.ANYTHING) and first.default in (REQUIRED, None)


def summary_of(factory: Callable[..., Any]) -> str:
    """The first paragraph of the factory's own docstring."""
    return _as_plain_text(inspect.cleandoc(factory.__doc__ or "").split("\n\n")[0])


def _declared_parameters(
    factory: Callable[..., Any],
) -> Iterator[tuple[Callable[..., Any], inspect.Parameter]]:
    """The factory's own parameters, then those that its `**kwargs` hands to a parent class."""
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
    """How many positions, and which keywords, a constructor fills in for its parent itself."""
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

    def holder() -> None: ...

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
    """One line, without Sphinx roles, and without a default that `--help` prints itself."""
    text = re.sub(
        r":\w+:(?=`)|<\w+>(?=`)|\s*\(default: (?:[^()]|\([^()]*\))*\)",
        "",
        text,
        flags=re.IGNORECASE,
    )
    return " ".join(text.replace("`_", "").replace("`", "").split())


def optional_method(component: Any, name: str, arguments: int) -> Callable[..., Any] | None:
    """A component's hook, or None. It may have something else of that name, for its own use."""
    method: Any = getattr(component, name, None)
    if not callable(method):
        return None
    try:
        signature_of(method).bind(*range(arguments))
    except (TypeError, ValueError):
        warn(
            f"{type(component).__name__}.{name} is never called: besides self, this hook must "
            f"take {arguments} argument{'' if arguments == 1 else 's'}"
        )
        return None
    return method
