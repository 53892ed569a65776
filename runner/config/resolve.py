"""Resolving layers of raw values into a `Config`: each slot's class, then that class's flags."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from runner.compat import AliasDict
from runner.components import values
from runner.components.discovery import discover
from runner.components.importing import import_dotted
from runner.components.kinds import requires_target
from runner.components.lookup import candidates, find, is_same_choice, name_for, refuse_broken
from runner.components.registry import Component
from runner.components.signature import Parameter, aliases_of, parameters_of
from runner.components.text import Url, to_text
from runner.config.config import COMMAND_LINE, DEFAULT, FALLBACK, Config, Layer, Setting, hook_dict
from runner.config.flatten import expanded, is_group, slot_flags
from runner.config.infer_task import implied_task
from runner.config.metric_flags import add_metric_flags
from runner.config.name_clashes import qualify_names, qualify_task
from runner.config.nested import NestedFlags
from runner.config.objects import OBJECT_PREFIX, ObjectName, refuse_stored_object
from runner.config.options import EXCLUSIVE, PLUGIN_FLAGS, YIELD_TO_TASK, Options
from runner.config.settings import context_of, dropped_flags, read_setting, read_settings
from runner.config.slots import SLOTS, Slot, slots_with
from runner.config.strategy_slots import add_strategy_slots, teacher_task_flags, weight_flags
from runner.config.unknown_flags import explain_unknown
from runner.errors import UnknownComponent, UnknownFlag, UserError, error_context
from runner.hooks import ComponentHooks, ModelHooks, hooks_of
from runner.task import Task, may_require_target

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
    stack = [_ungrouped(layer, {*parameters_of(task_class), *aliases}) for layer in stack]
    stack = [qualify_names(layer, task).respelled(aliases) for layer in stack]
    flags = NestedFlags(stack, task_name)
    settings = flags.settings

    # First the flags of the core and the task.
    task_flags = {name: p for name, p in parameters_of(task_class).items() if p.type}
    for flag, parameter in {**parameters_of(Options), **task_flags}.items():
        flags.add_option(flag, parameter)
    if settings["predictions"].value:  # saved predictions need no default model or loss
        flags.drop_defaults(lambda flag: flag.partition("_")[0] in ("model", "loss"))

    # Then each slot: its class, and the flags that the class's parameters become.
    waiting = slots_with(flag for layer in stack for flag in layer.values)
    slots: dict[str, Slot] = {}
    factories: dict[str, Callable[..., Any] | None] = {}
    while waiting:
        slot, earlier = waiting.pop(0), flags.stack
        slots[slot.name] = slot
        factory = factories[slot.name] = _add_slot(slot, flags, task_class, aliases)
        if slot.name == "model":
            _apply_loss_defaults(factory, flags, task)
        if slot.name == "strategy":
            added, stack = add_strategy_slots(
                factory, flags.stack, earlier, settings, task_class.strategy_defaults
            )
            flags.stack = [qualify_names(layer, task, added) for layer in stack]
            waiting = added + waiting
    metrics = _find_metrics(settings["metrics"].value, flags.stack, task_name)
    add_metric_flags(metrics, flags, task_class)
    flags.add_free_keywords()

    # Last, the training set and the model may change the defaults of the task's flags.
    stack = flags.stack
    if wanted := _task_defaults(factories, settings, AliasDict(task_flags, aliases)):
        stack[0] = replace(stack[0], values={**stack[0].values, **wanted}).respelled(aliases)
        settings |= read_settings(task_flags, stack)

    config = Config(
        layers=tuple(layers),
        settings=AliasDict(settings, aliases),
        task_class=task_class,
        slots=slots,
        factories=factories,
        metrics=metrics,
        dropped=flags.dropped,
        aliases=aliases,
        nested=flags.arguments,
        unstored=flags.unstored,
        unsettable=flags.unsettable,
    )
    _refuse_unknown(stack, config)
    _refuse_remote_code(stack, settings)
    _refuse_stored_server(stack, settings)
    of_task = {*YIELD_TO_TASK} & {*task_flags}
    _refuse_exclusive({flag: each for flag, each in settings.items() if flag not in of_task})
    if settings["predictions"].value and (config["model"] or config["loss"]):
        raise UserError("--predictions are scored without a model or a loss; leave those out")
    return config


def _ungrouped(layer: Layer, task_flags: set[str]) -> Layer:
    for key, value in layer.values.items():
        if is_group(key, value, task_flags.__contains__):
            layer = expanded(layer, key, slot_flags)
    return layer


def _add_slot(
    slot: Slot, flags: NestedFlags, task_class: type[Task], aliases: dict[str, str]
) -> Callable[..., Any] | None:
    """Add the settings of a slot and of its class's parameters, and return the class."""
    before = flags.stack
    chosen, flags.stack = _choose(slot, before)
    flags.settings[slot.name], factory = chosen, None
    if chosen.value is not None:
        flags.dropped |= dropped_flags(slot.name, chosen, before, flags.stack)
        factory = _find(slot.kind, slot.name, chosen.value, flags.stack, flags.task).factory
        aliases |= aliases_of(factory, f"{slot.name}_")
        flags.stack = [layer.respelled(aliases) for layer in flags.stack]
        parameters = slot.open_parameters(factory, task_class)
        for replaced in weight_flags(slot).values():
            parameters.pop(replaced.name, None)
        # Here `lr` becomes --optimizer_lr.
        flags.add_component(slot.name, factory, parameters, slot.injected(task_class))
    flags.settings |= read_settings(weight_flags(slot), flags.stack)
    of_task = teacher_task_flags(slot, task_class)
    free = {flag: p for flag, p in of_task.items() if flag not in flags.settings}
    flags.settings |= read_settings(free, flags.stack)  # A parameter of the class goes first.
    return factory


def resolve_options(layers: Sequence[Layer], only: Sequence[str] = ()) -> Options:
    """Parse the core's flags, or `only` some of them. This imports no plugin."""
    core = parameters_of(Options)
    wanted = only or [flag for flag in core if flag not in YIELD_TO_TASK]
    settings = read_settings({flag: core[flag] for flag in wanted}, layers)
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


def _choose_task(layers: Sequence[Layer]) -> Component:
    load_plugins(layers)
    task = read_settings({"task": parameters_of(Options)["task"]}, [*map(qualify_task, layers)])[
        "task"
    ]
    is_given = task.source != DEFAULT
    implied = None if is_given else implied_task(layers)
    return implied or find("task", task.value, context_of("task", task.source), is_users=is_given)


def _defaults(task: Component) -> Layer:
    usual = {slot.name: slot.default for slot in slots_with(()) if slot.default}
    own = cast(type[Task], task.factory).defaults
    return Layer(DEFAULT, {**usual, **own, "task": name_for(task, None)})


def _apply_loss_defaults(model: Any, flags: NestedFlags, task: Component) -> None:
    """Replace the task's default loss with the model's, or with none if it computes its own."""
    task_class, owns = cast(type[Task], task.factory), SLOTS["loss"].owns
    if wanted := hooks_of(model, ModelHooks).loss_defaults:
        flags.drop_defaults(owns)
        own = Layer(DEFAULT, {flag: value for flag, value in wanted.items() if owns(flag)})
        defaults = {**flags.stack[0].values, **qualify_names(own, task).values}
        flags.stack[0] = replace(flags.stack[0], values=defaults)
    elif may_require_target(task_class) and requires_target(model):
        flags.drop_defaults(owns)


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
            setting = read_setting(slot.name, parameter, layer)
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


def _refuse_remote_code(stack: Sequence[Layer], settings: Mapping[str, Setting]) -> None:
    """Keep a checkpoint from setting the keyword with which hubs' libraries run downloaded code."""
    for flag, setting in settings.items():
        if not (
            setting.source != DEFAULT
            and _allows_remote_code(flag, setting.value)
            and setting.changed
        ):
            continue
        if not _is_from_trusted_layer(flag, stack):
            raise UserError(
                f"{setting.source}: its run could run downloaded code; if you trust that, add "
                f"--{flag} {to_text(setting.value)}"
            )


def _refuse_stored_server(stack: Sequence[Layer], settings: Mapping[str, Setting]) -> None:
    """Keep a checkpoint from choosing the host that gets a run's logs and the user's token."""
    for flag, setting in settings.items():
        if setting.source == DEFAULT or not names_remote_server(flag, setting.value):
            continue
        if not _is_from_trusted_layer(flag, stack):
            raise UserError(
                f"{setting.source}: its run sent its logs to a server; if you trust that, add "
                f"--{flag} {to_text(setting.value)}"
            )


def _is_from_trusted_layer(flag: str, stack: Sequence[Layer]) -> bool:
    return [layer for layer in stack if flag in layer.values][-1].trusted


def names_remote_server(flag: str, value: Any) -> bool:
    """Tell whether a flag is a tracker's address, and not one on this machine."""
    if not (re.fullmatch(r"callback\d*_tracking_uri", flag) and isinstance(value, str)):
        return False
    return not re.fullmatch(r"(sqlite|file):///.*|http://(localhost|127\.0\.0\.1)(:\d+)?/?", value)


def _allows_remote_code(name: Any, value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(_allows_remote_code(key, item) for key, item in value.items())
    return str(name).endswith("trust_remote_code") and bool(value)


def _is_default_of_other_torch_version(flag: str, layer: Layer) -> bool:
    """Tell whether an unknown flag is a default value that another torch version stored."""
    return layer.source != COMMAND_LINE and any(
        flag.endswith((f"optimizer_{name}", f"scheduler_{name}"))
        and str(layer.values[flag]).lower() == default
        for name, default in _VERSION_SPECIFIC_DEFAULTS.items()
    )


def _find(kind: str, flag: str, name: str, stack: Sequence[Layer], task: str) -> Component:
    naming = [layer for layer in stack if flag in layer.values][-1]
    context, raw = context_of(flag, naming.source), naming.values[flag]
    for value in raw if isinstance(raw, list | tuple) else [raw]:
        if isinstance(value, ObjectName) and value == name:
            return Component(kind, name.removeprefix(OBJECT_PREFIX), value.factory, "object")
    refuse_stored_object(name, flag, context)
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
