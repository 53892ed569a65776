"""Finding the classes that a nested flag, such as `--model_encoder`, can choose."""

import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset, IterableDataset

from runner.components import lookup
from runner.components.discovery import plugins
from runner.components.nested import NestedType, Takes
from runner.components.registry import Component, builtin_plugins, plugin_of
from runner.components.signature import return_type_of

#: The kind under which checkpoints record where a nested flag's class came from.
KIND = "class"
#: What the registered functions of each kind make, if they do not say so.
_MADE_BY_KIND = {
    **dict.fromkeys(("model", "loss", "helper"), nn.Module),
    "dataset": Dataset,
    "optimizer": Optimizer,
    "scheduler": LRScheduler,
}


def choices_for(nested: NestedType, owner: Any, task: str) -> list[list[Component]]:
    """List the fitting classes in groups. In a clash of names, an earlier group wins.

    The groups are the user's plugins, the modules that define the parameter's `owner` and its
    annotation, the registered components, and torch.nn. None of this imports anything.
    """
    own = [plugin.module for plugin in plugins() if plugin.name not in builtin_plugins]
    in_plugins = [name for name in sys.modules if any(f"{name}.".startswith(f"{m}.") for m in own)]
    homes = [getattr(each, "__module__", "") for each in (owner, *nested.bases)]
    homes = [home for home in homes if home and plugin_of(home) not in builtin_plugins]
    registered = [
        Component(KIND, component.name, component.factory, component.plugin)
        for kind, made in _MADE_BY_KIND.items()
        for name in lookup.names(kind, task)
        for component in lookup.candidates(kind, name, task)
        if _fits(component.factory, nested, made)
    ]
    of_torch = [
        Component(KIND, name, member, nn.__name__)
        for name, member in inspect.getmembers(nn, inspect.isclass)
        if issubclass(member, nn.Module) and _fits(member, nested)
    ]
    return [[*_defined_in(in_plugins, nested)], [*_defined_in(homes, nested)], registered, of_torch]


def names_in(groups: list[list[Component]]) -> list[str]:
    return list(dict.fromkeys(choice.name for group in groups for choice in group))


def spellings(choice: Component) -> set[str]:
    """Return the names that choose a class: plain, with its plugin, and with its module."""
    return {choice.name, choice.qualified_name, dotted_name(choice.factory)}


def dotted_name(factory: Any) -> str:
    return f"{factory.__module__}.{factory.__name__}"


def can_construct(cls: type) -> bool:
    """Tell whether a class is complete, unlike a Protocol or a module without a `forward`."""
    if inspect.isabstract(cls) or getattr(cls, "_is_protocol", False):
        return False
    if issubclass(cls, nn.Module):
        return cls.forward is not nn.Module.forward
    return cls not in (Dataset, IterableDataset, Optimizer, LRScheduler)


def _defined_in(modules: list[str], nested: NestedType) -> Iterator[Component]:
    for module in dict.fromkeys(modules):
        for name, member in list(vars(sys.modules.get(module, typing)).items()):
            is_code = inspect.isclass(member) or inspect.isfunction(member)
            is_own = is_code and member.__module__ == module and not name.startswith("_")
            if is_own and _fits(member, nested):
                yield Component(KIND, name, member, plugin_of(module))


def _fits(factory: Callable[..., Any], nested: NestedType, made: Any = None) -> bool:
    """Tell whether a class, or what a function returns, suits a parameter."""
    if inspect.isclass(factory):
        made = factory
        if not can_construct(factory):
            return False
    elif not nested.bases:
        return True
    else:
        made = return_type_of(factory) or made
    if not inspect.isclass(made):
        return False
    if nested.takes is Takes.CALLABLE:
        return any("__call__" in vars(base) for base in made.__mro__)
    return not nested.bases or any(_is_subclass(made, base) for base in nested.bases)


def _is_subclass(cls: type, base: type) -> bool:
    """Like `issubclass`, but it also takes a Protocol, whose methods the class must have."""
    if not getattr(base, "_is_protocol", False):
        return base in cls.__mro__ or (inspect.isabstract(base) and issubclass(cls, base))
    protocols = [each for each in base.__mro__ if getattr(each, "_is_protocol", False)]
    members = [
        item for each in protocols if each is not typing.Protocol for item in vars(each).items()
    ]
    methods = {name for name, member in members if inspect.isfunction(member)}
    methods -= {"__init__", "__subclasshook__", "__annotate__", "__annotate_func__"}
    return methods <= {name for each in cls.__mro__ for name in vars(each)}
