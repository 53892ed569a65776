"""From layers of raw values to a config."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from runner.components import values
from runner.components.discovery import discover, import_dotted, import_plugin
from runner.components.registry import registered
from runner.components.signature import Parameter, parameters_of
from runner.components.text import Words, to_text, to_words
from runner.config.config import COMMAND_LINE, DEFAULT, Config, Layer, Setting
from runner.config.options import EXCLUSIVE, Options
from runner.config.slots import Slot, find_component, slots_with
from runner.config.unknown import explain_unknown
from runner.errors import UnknownComponent, UserError
from runner.task import Task

#: The one key of a layer that is not a flag. `stages.py` reads it.
STAGES = "stages"
_CLASS_NAME = values.union([values.TEXT, values.NONE])


def resolve(layers: Sequence[Layer]) -> Config:
    task_class = find_task(layers)
    stack = [Layer(DEFAULT, task_class.defaults), *layers]
    task_flags = {name: p for name, p in parameters_of(task_class).items() if p.type}
    settings = _settings({**parameters_of(Options), **task_flags}, stack)
    for name in settings["metrics"].value:
        find_component("metric", name, context_of("metrics", settings["metrics"].source))

    slots = slots_with(flag for layer in stack for flag in layer.values)
    factories: dict[str, Callable[..., Any] | None] = {}
    for slot in slots:
        chosen, stack = _choose(slot, stack, task_class.defaults.get(slot.name))
        settings[slot.name] = chosen
        factory = factories[slot.name] = _find_factory(slot, chosen, stack)
        if factory:
            settings |= _settings(slot.flags_of(factory, task_class.shared_options), stack)

    config = Config(tuple(layers), settings, task_class, {s.name: s for s in slots}, factories)
    for layer in stack:
        for flag in layer.values:
            if flag not in settings and flag != STAGES:
                cause = explain_unknown(flag, config)
                raise UserError(f"{context_of(flag, layer.source)}: {cause}")
    _refuse_exclusive(settings)
    return config


def resolve_options(layers: Sequence[Layer]) -> Options:
    """The core's flags alone, which say what else to read before the rest can be resolved."""
    settings = _settings(parameters_of(Options), layers)
    _refuse_exclusive(settings)
    return Options(**{flag: setting.value for flag, setting in settings.items()})


def find_task(layers: Sequence[Layer]) -> type[Task]:
    """Import the plugins, and return the task that the layers choose."""
    flags = parameters_of(Options)
    discover()
    trusted = [layer for layer in layers if layer.trusted]
    for plugin in _settings({"plugin": flags["plugin"]}, trusted)["plugin"].value:
        import_plugin(plugin)
    task = _settings({"task": flags["task"]}, layers)["task"]
    return cast(type[Task], find_component("task", task.value, context_of("task", task.source)))


def context_of(flag: str, source: str) -> str:
    """How an error about a flag starts."""
    return f"--{flag}" if source in (COMMAND_LINE, DEFAULT) else f"{source}: {flag}"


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
    return chosen, [layer.without(slot.owns) for layer in stack[:since]] + stack[since:]


def _find_factory(slot: Slot, chosen: Setting, stack: list[Layer]) -> Callable[..., Any] | None:
    name, context = chosen.value, context_of(slot.name, chosen.source)
    if name is None:
        return None
    if "." not in name or name in registered(slot.kind):
        return find_component(slot.kind, name, context)
    naming = [layer for layer in stack if slot.name in layer.values]
    if not naming[-1].trusted:
        raise UnknownComponent(f"{context}: {name} is imported only if the command names it")
    try:
        return import_dotted(name)
    except UserError as error:
        raise UserError(f"{context}: {error}") from None


def _settings(flags: Mapping[str, Parameter], layers: Sequence[Layer]) -> dict[str, Setting]:
    settings = {}
    for flag, parameter in flags.items():
        giving = [layer for layer in layers if flag in layer.values]
        if giving and giving[0].source == DEFAULT:  # the task's own
            parameter = replace(parameter, default=_read(flag, parameter, giving[0]).value)
        unset = Setting(parameter, parameter.default, DEFAULT)
        settings[flag] = _read(flag, parameter, giving[-1]) if giving else unset
    return settings


def _read(flag: str, parameter: Parameter, layer: Layer) -> Setting:
    assert parameter.type
    raw = layer.values[flag]
    bare = isinstance(raw, Words) and not raw
    if bare and parameter.type.is_switch:
        return Setting(parameter, True, layer.source)
    # A stored default comes back as the very default, even one that its annotation forbids.
    if not isinstance(raw, Words) and to_words(raw) == to_words(parameter.default):
        return Setting(parameter, parameter.default, layer.source)
    try:
        return Setting(parameter, parameter.type.read(raw), layer.source)
    except ValueError:
        got = "nothing" if bare or raw is None else to_text(raw)[:200]
        context = context_of(flag, layer.source)
        raise UserError(f"{context}: expected {parameter.type.expected}; got {got}") from None


def _refuse_exclusive(settings: Mapping[str, Setting]) -> None:
    for pair in EXCLUSIVE:
        if all(flag in settings and settings[flag].changed for flag in pair):
            first, second = pair
            advice = "give one of them"
            for flag in reversed(pair):
                if settings[flag].source != COMMAND_LINE:
                    off = to_text(settings[flag].parameter.default)
                    advice = f"--{flag} {off} overrides the one from {settings[flag].source}"
            raise UserError(f"--{first} and --{second} exclude each other; {advice}")
