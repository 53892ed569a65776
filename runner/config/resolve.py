"""From layers of raw values to a config."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from runner.components import values
from runner.components.discovery import discover
from runner.components.signature import Parameter, parameters_of
from runner.components.text import Words, to_plain, to_text
from runner.config.config import COMMAND_LINE, DEFAULT, Config, Layer, Setting
from runner.config.options import EXCLUSIVE, Options
from runner.config.slots import SLOTS, Slot, find_component
from runner.config.unknown import explain_unknown
from runner.errors import UserError
from runner.task import Task

_CLASS_NAME = values.union([values.TEXT, values.NONE])


def resolve(layers: Sequence[Layer]) -> Config:
    settings = _settings(parameters_of(Options), layers)
    task_class = find_task(settings["task"].value)
    stack = [Layer(DEFAULT, task_class.defaults), *layers]
    task_flags = {name: p for name, p in parameters_of(task_class).items() if p.type}
    settings = _settings({**parameters_of(Options), **task_flags}, stack)

    factories: dict[str, Callable[..., Any] | None] = {}
    for slot in SLOTS.values():
        chosen, stack = _choose(slot, stack, task_class.defaults.get(slot.name))
        settings[slot.name] = chosen
        factories[slot.name] = None
        if chosen.value is not None:
            context = _context(slot.name, chosen.source)
            factory = factories[slot.name] = find_component(slot.kind, chosen.value, context)
            settings |= _settings(slot.flags_of(factory, task_class.shared_options), stack)

    config = Config(tuple(layers), settings, task_class, factories)
    for layer in stack:
        for flag in layer.values:
            if flag not in settings:
                raise UserError(f"{_context(flag, layer.source)}: {explain_unknown(flag, config)}")
    return config


def resolve_options(layers: Sequence[Layer]) -> Options:
    """The core's flags alone, which say what else to read before the rest can be resolved."""
    settings = _settings(parameters_of(Options), layers)
    for first, second in EXCLUSIVE:
        if settings[first].value and settings[second].value:
            raise UserError(f"--{first} and --{second} exclude each other; give one of them")
    return Options(**{flag: setting.value for flag, setting in settings.items()})


def find_task(name: str) -> type[Task]:
    discover()
    return cast(type[Task], find_component("task", name, "--task"))


def _choose(slot: Slot, stack: list[Layer], default: str | None) -> tuple[Setting, list[Layer]]:
    """The slot's class, and the stack without what lower layers gave to another class."""
    value_type = _CLASS_NAME if slot.may_be_empty else values.TEXT
    parameter = Parameter(slot.name, value_type, default, slot.help)
    chosen, since = Setting(parameter, default, DEFAULT), 0
    for position, layer in enumerate(stack):
        if slot.name in layer.values:
            setting = _read(slot.name, parameter, layer)
            since = since if setting.value == chosen.value else position
            chosen = setting
    if chosen.value is None and not slot.may_be_empty:
        raise UserError(f"--{slot.name} is required, since the task has no default for it")
    lower = [
        Layer(layer.source, {k: v for k, v in layer.values.items() if not slot.owns(k)})
        for layer in stack[:since]
    ]
    return chosen, lower + stack[since:]


def _settings(flags: Mapping[str, Parameter], layers: Sequence[Layer]) -> dict[str, Setting]:
    settings = {}
    for flag, parameter in flags.items():
        top = next((layer for layer in reversed(layers) if flag in layer.values), None)
        settings[flag] = (
            _read(flag, parameter, top) if top else Setting(parameter, parameter.default, DEFAULT)
        )
    return settings


def _read(flag: str, parameter: Parameter, layer: Layer) -> Setting:
    assert parameter.type
    raw = layer.values[flag]
    bare = isinstance(raw, Words) and not raw
    if bare and parameter.type.is_switch:
        return Setting(parameter, True, layer.source)
    # A stored default comes back as the very default, even one that its annotation forbids.
    if not isinstance(raw, Words) and repr(raw) == repr(to_plain(parameter.default)):
        return Setting(parameter, parameter.default, layer.source)
    try:
        return Setting(parameter, parameter.type.read(raw), layer.source)
    except ValueError:
        got = "nothing" if bare else to_text(raw)[:200]
        context = _context(flag, layer.source)
        raise UserError(f"{context}: expected {parameter.type.expected}; got {got}") from None


def _context(flag: str, source: str) -> str:
    return f"--{flag}" if source == COMMAND_LINE else f"--{flag} (from {source})"
