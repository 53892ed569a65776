"""Telling from an annotation that a parameter takes an object which flags can build."""

import functools
import inspect
import os
import re
import types
import typing
from collections import abc
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from runner.components.records import is_record
from runner.components.values import LIST_LIKE, WRAPPERS, type_of_annotation

#: The classes of these modules are data, such as a tensor, that no constructor's flags describe.
_DATA_MODULES = (
    *("builtins", "collections", "collections.abc", "typing", "types", "argparse", "datetime"),
    *("numpy", "torch", "torch._C", "torch.nn.parameter"),
)
#: A bare `Callable` of such a name makes an object, as `norm_layer` does.
_FACTORY_NAME = re.compile(r"(^|_)(layer|block|cls|class|type|factory)$")


class Takes(Enum):
    """What a nested parameter receives."""

    #: An instance of the chosen class.
    INSTANCE = auto()
    #: The chosen class itself, or a partial of it.
    CLASS = auto()
    #: Something to call: an instance of the chosen class, or the chosen function.
    CALLABLE = auto()
    LIST = auto()
    TUPLE = auto()


@dataclass(frozen=True)
class NestedType:
    """The type of a parameter whose value is built from further flags.

    Args:
        bases: The chosen class has to fit one of these. With none, anything fits.
        items: The annotation of a list's items, or those of a tuple's.
        container: What holds a list's items.
    """

    takes: Takes
    bases: tuple[type, ...] = ()
    items: tuple[Any, ...] = ()
    container: type = list
    may_be_none: bool = False


def nested_type_of(annotation: Any, default: Any, name: str) -> NestedType | None:
    """Return a parameter's nested type, or None if flags cannot build its value."""
    if annotation is inspect.Parameter.empty:
        return _of_default(default)
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in WRAPPERS:
        return nested_type_of(arguments[0], default, name)
    if origin in (typing.Union, types.UnionType):
        return _of_union(arguments, default, name)
    if origin is type:
        return NestedType(Takes.CLASS, _classes_in(arguments[0]) if arguments else ())
    if origin is abc.Callable:
        # One that returns what it takes, such as an image, is a transform and makes nothing.
        taken = arguments[0] if arguments and isinstance(arguments[0], list) else []
        is_transform = bool(taken) and arguments[-1] in taken
        made = _classes_in(arguments[-1]) if arguments and not is_transform else ()
        says_nothing = not arguments or arguments[-1] is Any
        if made or (says_nothing and (_is_class(default) or _FACTORY_NAME.search(name))):
            return NestedType(Takes.CLASS, made)
        return NestedType(Takes.CALLABLE)
    if origin is tuple and arguments and arguments[-1] is not Ellipsis:
        can_set = all(type_of_annotation(a) or nested_type_of(a, None, "") for a in arguments)
        return NestedType(Takes.TUPLE, items=arguments, container=tuple) if can_set else None
    if origin is tuple or origin in LIST_LIKE:
        if arguments and nested_type_of(arguments[0], None, ""):
            container = tuple if origin is tuple else list
            return NestedType(Takes.LIST, items=arguments[:1], container=container)
        return None
    bases = _classes_in(annotation)
    return NestedType(Takes.INSTANCE, bases) if bases else None


def _of_union(members: tuple[Any, ...], default: Any, name: str) -> NestedType | None:
    found = [each for member in members if (each := nested_type_of(member, default, name))]
    if not found:
        return None
    # Of `nn.Module | type[nn.Module]`, the default tells which the code expects.
    first = min(found, key=lambda each: (each.takes is Takes.CLASS) != _is_class(default))
    bases = tuple(base for each in found if each.takes is first.takes for base in each.bases)
    return replace(first, bases=bases, may_be_none=type(None) in members)


def _of_default(default: Any) -> NestedType | None:
    """Infer the nested type of a parameter without an annotation, such as `act=nn.ReLU`."""
    if default is inspect.Parameter.empty:
        return None
    if _is_class(default):
        return NestedType(Takes.CLASS, _module_base(getattr(default, "func", default)))
    if is_record(type(default)):
        return NestedType(Takes.INSTANCE, (type(default),))
    if bases := _module_base(type(default)):
        return NestedType(Takes.INSTANCE, bases)
    return NestedType(Takes.CALLABLE) if callable(default) else None


def _classes_in(annotation: Any) -> tuple[type, ...]:
    """List the classes that an annotation allows and that a constructor can build."""
    origin = typing.get_origin(annotation) or annotation
    if origin in (typing.Union, types.UnionType):
        return tuple(cls for each in typing.get_args(annotation) for cls in _classes_in(each))
    if isinstance(origin, typing.TypeVar):
        return _classes_in(origin.__bound__)
    if not inspect.isclass(origin) or origin.__module__ in _DATA_MODULES:
        return ()
    return () if issubclass(origin, Enum | os.PathLike | str | int | float) else (origin,)


def _is_class(value: Any) -> bool:
    if isinstance(value, functools.partial):
        value = value.func
    return inspect.isclass(value) and value is not inspect.Parameter.empty


def _module_base(cls: type) -> tuple[type, ...]:
    """Return `nn.Module` if the class derives from it. A bare --help must not import torch."""
    return tuple(base for base in cls.__mro__ if base.__module__ == "torch.nn.modules.module")
