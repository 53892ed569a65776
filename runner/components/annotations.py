"""Choosing a flag's value type from a parameter's annotation or default."""

import os
import types
import typing
from collections import abc
from enum import Enum
from pathlib import PurePath
from typing import Annotated, Any, Literal

from runner.components import values
from runner.components.text import Url
from runner.components.values import Rule, ValueType

_SIMPLE = {
    type(None): values.NONE,
    bool: values.BOOL,
    int: values.INT,
    float: values.FLOAT,
    str: values.TEXT,
    Url: values.URL,
}
_LIST_LIKE = (list, abc.Sequence, abc.MutableSequence, abc.Iterable, abc.Collection)


def type_of_annotation(annotation: Any) -> ValueType | None:
    """Return the value type for an annotation, or None if no flag can set it, as for a tensor."""
    origin = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if annotation is None:
        return values.NONE
    if annotation is Any:
        return values.ANYTHING
    if origin is Annotated:
        inner = type_of_annotation(arguments[0])
        for rule in arguments[1:]:
            if inner and isinstance(rule, Rule):
                inner = values.with_rule(inner, rule)
        return inner
    if origin is Literal:
        return values.one_of(arguments)
    if origin in (typing.Union, types.UnionType):
        members = list(dict.fromkeys(filter(None, map(type_of_annotation, arguments))))
        if members in ([], [values.NONE]):
            return None
        return members[0] if len(members) == 1 else values.union(members)
    if origin is tuple and arguments and arguments[-1] is not Ellipsis:
        elements = [element for element in map(type_of_annotation, arguments) if element]
        return values.fixed_tuple(elements) if len(elements) == len(arguments) else None
    if origin is tuple or origin in _LIST_LIKE:
        element = type_of_annotation(arguments[0]) if arguments else values.ANYTHING
        return element and values.sequence(element, tuple if origin is tuple else list)
    if not isinstance(origin, type):
        return None
    if issubclass(origin, Enum):
        return values.one_of(list(origin))
    if issubclass(origin, PurePath | os.PathLike):
        return values.PATH
    return _SIMPLE.get(origin)


def type_of_default(default: Any) -> ValueType | None:
    """Infer the value type of a parameter without an annotation from its default."""
    if default is None:
        return values.ANYTHING
    if type(default) is int:
        return values.NUMBER
    if type(default) not in (list, tuple):
        return type_of_annotation(type(default))
    elements = {type_of_default(item) for item in default}
    if None in elements:
        return None
    element = elements.pop() if len(elements) == 1 else None
    return values.sequence(element or values.ANYTHING, type(default))
