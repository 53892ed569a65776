"""Resolving layers of raw values into a `Config`: each slot's class, then that class's flags."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from runner.compat import AliasDict
from runner.components import values
from runner.components.discovery import discover
from runner.components.importing import import_dotted
from runner.components.lookup import candidates, find, is_same_choice, name_for, refuse_broken
from runner.components.registry import Component
from runner.components.signature import Parameter, aliases_of, parameters_of
from runner.components.text import Url, Words, to_text, to_words
from runner.config.config import COMMAND_LINE, DEFAULT, FALLBACK, Config, Layer, Setting, hook_dict
from runner.config.infer_task import implied_task
from runner.config.name_clashes import qualify_names, qualify_task
from runner.config.options import EXCLUSIVE, PLUGIN_FLAGS, Options
from runner.config.slots import Slot, slots_with
from runner.config.strategy_slots import add_strategy_slots, weight_flags
from runner.config.unknown_flags import explain_unknown
from runner.errors import UnknownComponent, UnknownFlag, UserError, error_context
from runner.hooks import ComponentHooks, hooks_of
from runner.task import Task

#: The one key of a layer that is not a flag. `stages.py` reads it.
STAGES = "stages"
_CLASS_NAME = values.union([values.TEXT, values.NONE])
#: Parameters of optimizers and schedulers that only some versions of torch have, and their default.
_VERSION_SPECIFIC_DEFAULTS = {"decoupled_weight_decay": "false", "verbose": "deprecated"}


def resolve(layers: Sequence[Layer]) -> Config:
    """Resolve the layers, on top of the task's defaults. An unknown flag is an error."""
    task = _choose_task(layers)
    task_class, task_name = cast(type[Task], task.factory), name_for(task, None)
    aliases = aliases_of(task_class)
    stack = [_defaults(task), *map(qualify_task, layers)]
    stack = [qualify_names(layer, task).respelled(aliases) for layer in stack]

    # First the flags of the core and the task.
    task_flags = {name: p for name, p in parameters_of(task_class).items() if p.type}
    settings = _settings({**parameters_of(Options), **task_flags}, stack)
    if settings["predictions"].value:  # saved predictions need no default model or loss
        stack[0] = stack[0].without(lambda flag: flag.partition("_")[0] in ("model", "loss"))
    metrics = _find_metrics(settings["metrics"].value, stack, task_name)

    # Then each slot: its class, and the flags that the class's parameters become.
    waiting = slots_with(flag for layer in stack for flag in layer.values)
    slots: dict[str, Slot] = {}
    factories: dict[str, Callable[..., Any] | None] = {}
    dropped: dict[tuple[str, str], list[str]] = {}
    while waiting:
        slot, earlier = waiting.pop(0), stack
        chosen, stack = _choose(slot, stack)
        factory, flags = None, weight_flags(slot)
        if chosen.value is not None:
            dropped |= _dropped(slot, chosen, earlier, stack)
            factory = _find(slot.kind, slot.name, chosen.value, stack, task_name).factory
            flags = slot.flags_of(factory, task_class) | flags
            aliases |= aliases_of(factory, f"{slot.name}_")
            stack = [layer.respelled(aliases) for layer in stack]
        slots[slot.name], settings[slot.name], factories[slot.name] = slot, chosen, factory
        settings |= _settings(flags, stack)
        if slot.name == "strategy":
            added, stack = add_strategy_slots(factory, stack, earlier, settings)
            stack = [qualify_names(layer, task, added) for layer in stack]
            waiting = added + waiting

    # Last, the training set and the model may change the defaults of the task's flags.
    if wanted := _task_defaults(factories, settings, AliasDict(task_flags, aliases)):
        stack[0] = replace(stack[0], values={**stack[0].values, **wanted}).respelled(aliases)
        settings |= _settings(task_flags, stack)

    by_flag = AliasDict(settings, aliases)
    config = Config(tuple(layers), by_flag, task_class, slots, factories, metrics, dropped, aliases)
    _refuse_unknown(stack, config)
    _refuse_exclusive(settings)
    if settings["predictions"].value and (config["model"] or config["loss"]):
        raise UserError("--predictions are scored without a model or a loss; leave those out")
    return config


def resolve_options(layers: Sequence[Layer], only: Sequence[str] = ()) -> Options:
    """Parse the core's flags, or `only` some of them. This imports no plugin."""
    core = parameters_of(Options)
    wanted = only or [flag for flag in core if flag != "upload"]  # see upload_in
    settings = _settings({flag: core[flag] for flag in wanted}, layers)
    _refuse_exclusive(settings)
    return Options(**{flag: setting.value for flag, setting in settings.items()})


def upload_in(layers: Sequence[Layer]) -> Url | None:
    """Return the URL of --upload. A checkpoint cannot set it, and a task's own flag hides it."""
    giving = [layer for layer in layers if layer.trusted and "upload" in layer.values]
    if not giving or "upload" in parameters_of(find_task(layers)):
        return None
    return resolve_options(giving, only=["upload"]).upload


def load_plugins(layers: Sequence[Layer]) -> None:
    """Import the installed plugins, and those that the user's flags ask for."""
    options = resolve_options([layer for layer in layers if layer.trusted], only=PLUGIN_FLAGS)
    discover(options.plugin, local=not options.no_local_plugins)


def find_task(layers: Sequence[Layer]) -> type[Task]:
    """Import the plugins, and return the task that the layers choose."""
    return cast(type[Task], _choose_task(layers).factory)


def context_of(flag: str, source: str) -> str:
    """Return the start of an error about a flag: the flag, or the file and its key."""
    return f"--{flag}" if source in (COMMAND_LINE, DEFAULT) else f"{source}: {flag}"


def _choose_task(layers: Sequence[Layer]) -> Component:
    load_plugins(layers)
    task = _settings({"task": parameters_of(Options)["task"]}, [*map(qualify_task, layers)])["task"]
    is_given = task.source != DEFAULT
    implied = None if is_given else implied_task(layers)
    return implied or find("task", task.value, context_of("task", task.source), is_users=is_given)


def _defaults(task: Component) -> Layer:
    usual = {slot.name: slot.default for slot in slots_with(()) if slot.default}
    own = cast(type[Task], task.factory).defaults
    return Layer(DEFAULT, {**usual, **own, "task": name_for(task, None)})


def _task_defaults(
    factories: Mapping[str, Any], settings: Mapping[str, Setting], task_flags: Mapping[str, Any]
) -> dict[str, Any]:
    """Collect the `task_defaults` hooks of the training set and then of the model."""
    defaults: dict[str, Any] = {}
    for slot in ("training_dataset", "model"):
        if settings[slot].source != FALLBACK:  # the task is built before a fallback is known
            hook = hooks_of(factories[slot], ComponentHooks).task_defaults
            defaults |= hook_dict(hook, slot, settings)
    return {flag: value for flag, value in defaults.items() if flag in task_flags}


def _choose(slot: Slot, stack: list[Layer]) -> tuple[Setting, list[Layer]]:
    """Choose the slot's class, and drop the flags that lower layers gave to a different class."""
    value_type = _CLASS_NAME if slot.may_be_empty else values.TEXT
    parameter = Parameter(slot.name, value_type, stack[0].values.get(slot.name), slot.help)
    chosen, since = Setting(parameter, parameter.default, DEFAULT), 0
    for position, layer in enumerate(stack):
        if slot.name in layer.values:
            setting = _read(slot.name, parameter, layer)
            if not is_same_choice(slot.kind, setting.value, chosen.value):
                since = position
            chosen = setting
    kept = weight_flags(slot)  # Like --weights, these outlast a change of class.
    lower = [layer.without(lambda f: slot.owns(f) and f not in kept) for layer in stack[:since]]
    return chosen, lower + stack[since:]


def _refuse_unknown(stack: Sequence[Layer], config: Config) -> None:
    for layer in stack:
        for flag in layer.values:
            is_known = flag in config.settings or flag == STAGES
            if not is_known and not _is_default_of_other_torch_version(flag, layer):
                error = UnknownFlag(explain_unknown(flag, config))
                error.context = (context_of(flag, layer.source),)
                error.flag, error.known = flag, tuple(config.settings)
                raise error


def _is_default_of_other_torch_version(flag: str, layer: Layer) -> bool:
    """Tell whether an unknown flag is a default value that another torch version stored."""
    return layer.source != COMMAND_LINE and any(
        flag.endswith((f"optimizer_{name}", f"scheduler_{name}"))
        and str(layer.values[flag]).lower() == default
        for name, default in _VERSION_SPECIFIC_DEFAULTS.items()
    )


def _dropped(
    slot: Slot, chosen: Setting, before: Sequence[Layer], after: Sequence[Layer]
) -> dict[tuple[str, str], list[str]]:
    """List, by config file, the flags that were dropped since the slot got another class."""
    kept = {slot.name, *(flag for layer in after for flag in layer.values)}
    dropped = {}
    for layer in before:
        file = layer.source.partition(", stage ")[0]
        is_users = layer.trusted and file not in (DEFAULT, FALLBACK)
        flags = [flag for flag in layer.values if flag not in kept]
        if is_users and flags and not chosen.source.startswith(f"{file}, stage "):
            dropped[slot.name, layer.source] = flags
    return dropped


def _find(kind: str, flag: str, name: str, stack: Sequence[Layer], task: str) -> Component:
    naming = [layer for layer in stack if flag in layer.values][-1]
    context = context_of(flag, naming.source)
    if "." not in name or candidates(kind, name):
        return find(kind, name, context, task, is_users=naming.is_users and not naming.sources)
    refuse_broken(name, context)
    if not naming.trusted:
        raise UnknownComponent(f"{context}: {name} is imported only if the command names it")
    module, _, last = name.rpartition(".")
    with error_context(context):
        return Component(kind, last, import_dotted(name), module)


def _find_metrics(names: Sequence[str], stack: Sequence[Layer], task: str) -> dict[str, Any]:
    """Look up the metrics, and key them by their plain names unless two of them share one."""
    found = []
    for name in dict.fromkeys(names):
        metric = _find("metric", "metrics", name, stack, task)
        if name not in (metric.name, metric.qualified_name):  # its class's module path
            metric = replace(metric, name=name.rpartition(".")[2])
        found.append(metric)
    plain = [metric.name for metric in found]
    return {m.name if plain.count(m.name) == 1 else m.qualified_name: m.factory for m in found}


def _settings(flags: Mapping[str, Parameter], layers: Sequence[Layer]) -> dict[str, Setting]:
    """Parse each flag from the last layer that has it, or else take its default."""
    settings = {}
    for flag, parameter in flags.items():
        giving = [layer for layer in layers if flag in layer.values]
        if giving and giving[0].source == DEFAULT:  # the task's default replaces the parameter's
            parameter = replace(parameter, default=_read(flag, parameter, giving[0]).value)
        unset = Setting(parameter, parameter.default, DEFAULT)
        settings[flag] = _read(flag, parameter, giving[-1]) if giving else unset
    return settings


def _read(flag: str, parameter: Parameter, layer: Layer) -> Setting:
    assert parameter.type
    raw = layer.values[flag]
    # A stored default comes back as the very default, even one that its annotation forbids.
    if not isinstance(raw, Words) and to_words(raw) == to_words(parameter.default):
        return Setting(parameter, parameter.default, layer.source)
    value = parameter.type.read_given(raw, context_of(flag, layer.source))
    return Setting(parameter, value, layer.source)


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
