"""Turning the keyword arguments of `runner.run` into config layers. They may hold any object."""

import inspect
import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from runner.components import registry
from runner.components.choices import dotted_name
from runner.components.lookup import name_for
from runner.components.registry import LOCAL_FOLDER, Component
from runner.components.signature import REQUIRED, parameters_of
from runner.components.text import Words, is_plain
from runner.config.config import COMMAND_LINE, Layer
from runner.config.flatten import flattened, slot_flags
from runner.config.objects import GivenObject, ObjectName
from runner.config.resolve import STAGES, load_plugins
from runner.config.slots import kind_chosen_by, slot_of
from runner.data.from_dataloader import unpack_dataloader
from runner.errors import UserError

_OBJECT_KINDS = ("model", "loss", "dataset", "metric", "callback", "strategy")


def layers_from(*settings: Mapping[str, Any]) -> list[Layer]:
    """Make a layer of each mapping, with paths as text, and names for classes and objects."""
    layers = [Layer(COMMAND_LINE, _with_paths_as_text(flattened(each))) for each in settings]
    if all(is_plain(layer.values) for layer in layers):
        return layers
    load_plugins(layers)  # A class may be one of theirs.
    return [Layer(COMMAND_LINE, _with_names(layer.values)) for layer in layers]


def _with_paths_as_text(values: Mapping[str, Any]) -> dict[str, Any]:
    def as_text(value: Any) -> Any:
        if type(value) in (list, tuple) and any(isinstance(each, os.PathLike) for each in value):
            return [as_text(each) for each in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    changed = {flag: as_text(value) for flag, value in values.items()}
    if type(values.get(STAGES)) in (list, tuple):
        changed[STAGES] = [_with_paths_as_text(flattened(stage)) for stage in values[STAGES]]
    return changed


def _with_names(values: Mapping[str, Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    from_loaders: dict[str, Any] = {}
    for flag, value in values.items():
        kind = kind_chosen_by(flag)
        if flag == STAGES and isinstance(value, list):
            named[flag] = [_with_names(stage) for stage in value]
        elif kind and isinstance(value, Mapping):  # A strategy's slot, which is still nested.
            named |= _with_names(dict(slot_flags(flag, value)))
        elif kind == "dataset" and isinstance(value, DataLoader):
            given, flags = unpack_dataloader(value, flag)
            named[flag] = given.name()
            if flag == "training_dataset":  # Validation shares --batch_size, and training decides.
                from_loaders |= flags
            else:
                from_loaders = flags | from_loaders
        elif kind == "metric" and type(value) in (list, tuple):
            named[flag] = [_component_name(flag, kind, each, values) for each in value]
        elif kind:
            named[flag] = _component_name(flag, kind, value, values)
        elif slot_of(flag) or flag.startswith(("collate_fn", "metrics_")):
            named[flag] = _argument_name(value)
        else:
            named[flag] = value
    return from_loaders | named


def _component_name(flag: str, kind: str, value: Any, values: Mapping[str, Any]) -> Any:
    if value is None or isinstance(value, str | Words):
        return value
    is_factory = inspect.isclass(value) or (callable(value) and hasattr(value, "__name__"))
    if is_factory and not _is_loss_function(flag, value, values):
        return _class_name(kind, value)
    if kind not in _OBJECT_KINDS or not (slot_of(flag) or kind == "metric"):
        raise UserError(
            f"--{flag}: give the class or its name, not a {type(value).__name__} object, since "
            "the run has to build it"
        )
    return GivenObject(value).name()


def _is_loss_function(flag: str, value: Any, values: Mapping[str, Any]) -> bool:
    """Tell a function like `F.cross_entropy` from one that builds a loss from flags."""
    if flag != "loss" or inspect.isclass(value):
        return False
    required = [name for name, each in parameters_of(value).items() if each.default is REQUIRED]
    return len(required) > 1 and not any(f"loss_{name}" in values for name in required)


def _argument_name(value: Any) -> Any:
    """Name the value of a component's parameter, unless it is plain."""
    if is_plain(value) or isinstance(value, numbers.Number | np.generic):
        return value
    if type(value) is dict:
        return {key: _argument_name(item) for key, item in value.items()}
    if type(value) in (list, tuple) and all(map(_describes_something, value)):
        return [_argument_name(item) for item in value]
    is_code = inspect.isclass(value) or inspect.isfunction(value)
    if is_code and value.__name__.isidentifier():
        return ObjectName.of(dotted_name(value), value)
    return GivenObject(value).name()


def _describes_something(item: Any) -> bool:
    """Tell whether a list's item is a setting or a class, rather than a finished object."""
    is_number = isinstance(item, numbers.Number | np.generic)
    return is_number or is_plain(item) or type(item) is dict or inspect.isclass(item)


def _class_name(kind: str, factory: Any) -> str:
    """Return a class's name. One that no plugin provides is named by its dotted path."""
    for component in registry.components(kind):
        was_given_before = component.yields and component.plugin == factory.__module__
        if was_given_before or not _is_same_code(component.factory, factory):
            continue
        if kind == "metric" and component.suits_any_task and component.name != factory.__name__:
            return dotted_name(factory)  # Its scores go by the class's name.
        return name_for(component, None)
    given = Component(kind, factory.__name__, factory, factory.__module__, yields=True)
    registry.remove(lambda c: (c.kind, c.qualified_name) == (kind, given.qualified_name))
    registry.add(given)
    return given.qualified_name


def _is_same_code(offered: Any, given: Any) -> bool:
    """Tell whether two classes are one. `from plugins.mine import Net` imports a second copy."""
    imported_twice = given.__module__ == f"{LOCAL_FOLDER}.{offered.__module__}"
    return offered is given or (imported_twice and offered.__qualname__ == given.__qualname__)
