"""Flattening nested settings into flags: `optimizer: {lr: 0.1}` becomes `optimizer_lr: 0.1`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from runner.components.signature import parameters_of
from runner.config.config import Layer
from runner.config.options import ALIASES, Options
from runner.config.parsers import unique_dict
from runner.config.slots import slot_of
from runner.errors import UserError, error_context

#: The keys that name a class. The second is Hydra's.
CLASS_KEYS = ("class", "_target_")
#: Hydra's instructions on how to construct. Here the parameter's annotation decides that.
_HYDRA_KEYS = ("_partial_", "_convert_", "_recursive_")

Pairs = Iterator[tuple[str, Any]]


def flattened(settings: Any) -> dict[str, Any]:
    """Flatten the core slots and the metrics. What lies deeper depends on the chosen classes."""
    if not isinstance(settings, Mapping):
        raise UserError(f"expected settings like `batch_size: 4`; got {str(settings)[:60]!r}")
    return unique_dict(_flags_in(settings))


def expanded(layer: Layer, flag: str, expand: Callable[[str, Any], Pairs]) -> Layer:
    """Replace one flag of a layer by the flags that `expand` makes of its value."""
    others = [pair for pair in layer.values.items() if pair[0] != flag]
    with error_context(layer.source):
        return replace(layer, values=unique_dict([*others, *expand(flag, layer.values[flag])]))


def slot_flags(slot: str, value: Any) -> Pairs:
    """Yield the flags in a slot's value. Without another key for the class, `name` is that."""
    if isinstance(value, Mapping) and not names_class(value):
        value = {"class" if key == "name" else key: item for key, item in value.items()}
    return nested_flags(slot, value)


def nested_flags(flag: str, value: Any) -> Pairs:
    """Yield the flags in a value that may be a mapping of a class and its parameters."""
    if not isinstance(value, Mapping):
        yield flag, value
        return
    for key, item in value.items():
        if key in CLASS_KEYS:
            yield flag, item
        elif key not in _HYDRA_KEYS:
            yield f"{flag}_{as_flag(key)}", item


def is_group(key: str, value: Any, is_flag: Callable[[str], bool]) -> bool:
    """Tell whether a key only groups flags that start alike, as in `validation: {frequency: 1}`."""
    inner = value if isinstance(value, Mapping) and not is_flag(key) else ()
    return any(is_flag(f"{key}_{as_flag(name)}") for name in inner)


def names_class(value: Any) -> bool:
    return isinstance(value, Mapping) and any(key in value for key in CLASS_KEYS)


def metric_prefix(name: str) -> str:
    """Return what a metric's flags start with, such as "metrics_JaccardIndex"."""
    return f"metrics_{name.rpartition('.')[2]}"


def as_flag(key: Any) -> str:
    return str(key).strip().removeprefix("--").replace("-", "_")


def _flags_in(settings: Mapping[Any, Any]) -> Pairs:
    for key, value in settings.items():
        flag = as_flag(key)
        flag = ALIASES.get(f"--{flag}", flag)
        slot = slot_of(flag)
        if slot and slot.name == flag:
            yield from slot_flags(flag, value)
        elif flag == "metrics" and isinstance(value, Mapping | list | tuple):
            yield from _metric_flags(value)
        elif not slot and is_group(flag, value, _is_core_flag):
            yield from slot_flags(flag, value)
        else:
            yield flag, value


def _is_core_flag(flag: str) -> bool:
    return flag in parameters_of(Options) or slot_of(flag) is not None


def _metric_flags(metrics: Any) -> Pairs:
    entries = [metrics] if isinstance(metrics, Mapping) else metrics
    if not any(isinstance(entry, Mapping) for entry in entries):
        yield "metrics", metrics
        return
    names = []
    for entry in entries:
        flags = dict(slot_flags("", entry))
        if "" not in flags:
            raise UserError("metrics: each entry needs a `class`")
        name = flags.pop("")
        if name in names:
            raise UserError(f"metrics: {name} is given twice; for a second, write a subclass")
        names.append(name)
        prefix = metric_prefix(getattr(name, "__name__", str(name)))
        yield from ((prefix + flag, value) for flag, value in flags.items())
    yield "metrics", names
