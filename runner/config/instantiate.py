"""Calling a component's constructor with its flags: how `--optimizer_lr` becomes `Adam(lr=...)`."""

import inspect
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from runner.compat import flownet2_args, takes_flownet2_args
from runner.components.nested import Takes
from runner.components.records import is_record
from runner.components.signature import REQUIRED, Parameter, parameters_of
from runner.components.text import to_plain
from runner.config.config import DEFAULT, Config, direct_settings
from runner.errors import MissingFlag, UserError
from runner.runtime.devices import Devices
from runner.samples import Phase
from runner.task import Task


def build_task(config: Config) -> Task:
    flags = [name for name, each in parameters_of(config.task_class).items() if each.type]
    try:
        task = config.task_class(**{flag: config[flag] for flag in flags})
    except UserError as error:
        error.slot, error.context = "task", (f"--{error.parameter or 'task'}", *error.context)
        raise
    vars(task)["model_has_own_loss"] = config.has_own_loss  # It may be a frozen dataclass.
    vars(task)["target_is_optional"] = not config.needs_target
    return task


def build(config: Config, slot: str, devices: Devices | None = None, /, **injected: Any) -> Any:
    """Construct the component in a slot, such as "optimizer".

    Each flag `--<slot>_<name>` becomes the keyword `name`. The `injected` values, the task's shared
    options and the dataset metadata are passed too, if the constructor has such a parameter.
    """
    factory, chosen = config.factories[slot], f"{config.flag(slot)} {config[slot]}"
    if factory is None:
        reason = f"--task {config['task']} has no default for it"
        raise UserError(f"{config.flag(slot)} is required, since {reason}")
    parameters = parameters_of(factory)
    arguments = dict(config.choice(slot).parameters)

    offered = {name: config[name] for name in config.task_class.shared_options} | injected
    if config.slots[slot].kind != "dataset":
        offered = config.all_facts | offered
    args = offered.pop("args", None)
    arguments |= _nested_arguments(config, slot, offered)
    if takes_flownet2_args(parameters):
        offered["is_cropped"] = config.slots[slot].phase == Phase.TRAINING
        if arguments.get("args") is None:
            offered["args"] = args or args_namespace(config, devices or Devices())
    arguments |= {name: offered[name] for name in parameters if name in offered}
    _check_required(config, slot, chosen, parameters, arguments)
    try:
        with errors_of_slot(config, slot):
            return _call(factory, arguments)
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        # This is how torch's optimizers and schedulers refuse a setting. Elsewhere it is a bug.
        if not factory.__module__.startswith("torch.optim"):
            raise
        raise UserError(f"{chosen}: {error}") from None


def build_nested(config: Config, flag: str, offered: Mapping[str, Any]) -> Any:
    """Build the value of a nested flag, such as `--model_encoder`, from the flags under it.

    `offered` are the run's values, such as `num_classes`, for the parameters that no flag gives.
    """
    argument = config.nested[flag]
    factory, takes = argument.factory, argument.type.takes
    if factory is None:
        return None
    arguments = given_arguments(config, flag, offered)
    if takes in (Takes.LIST, Takes.TUPLE):
        items = {n: s.parameter for n, s in direct_settings(flag, config.settings).items()}
        _check_required(config, flag, config.flag(flag), items, arguments)
        return factory(arguments[name] for name in items)

    parameters, arguments = parameters_of(factory), {**argument.preset, **arguments}
    # A function that still lacks an argument is itself the callable. Any other one makes it.
    lacks_input = inspect.isbuiltin(factory) or any(_missing(parameters, arguments))
    if takes is Takes.CLASS or (argument.is_partial and lacks_input):
        return partial(factory, **arguments) if arguments else factory
    chosen = f"{config.flag(flag)} {getattr(factory, '__name__', config[flag])}"
    _check_required(config, flag, chosen, parameters, arguments)
    try:
        with errors_of_slot(config, flag):
            return _call(factory, arguments)
    except ValueError as error:  # This is how a record refuses a value.
        if not is_record(factory):
            raise
        raise UserError(f"{chosen}: {' '.join(str(error).split()):.400}") from None


def given_arguments(config: Config, prefix: str, offered: Mapping[str, Any]) -> dict[str, Any]:
    """Collect the arguments that flags give to one constructor. Defaults are left to it."""
    arguments = {}
    for name, setting in direct_settings(prefix, config.settings).items():
        is_given = setting.source != DEFAULT
        if setting.parameter.is_from_run and not is_given and name in offered:
            arguments[name] = offered[name]
        elif is_given and not setting.parameter.nested:
            arguments[name] = setting.value
    return arguments | _nested_arguments(config, prefix, offered)


def _nested_arguments(config: Config, parent: str, offered: Mapping[str, Any]) -> dict[str, Any]:
    return {
        argument.name: build_nested(config, flag, offered)
        for flag, argument in config.nested.items()
        if argument.parent == parent and argument.is_set
    }


def _missing(parameters: Mapping[str, Parameter], arguments: Mapping[str, Any]) -> list[str]:
    required = [p.name for p in parameters.values() if p.default is REQUIRED and not p.may_omit]
    return [name for name in required if name not in arguments]


def _check_required(
    config: Config,
    prefix: str,
    chosen: str,
    parameters: Mapping[str, Parameter],
    arguments: Mapping[str, Any],
) -> None:
    for name in _missing(parameters, arguments):
        if f"{prefix}_{name}" not in config.settings:
            raise UserError(f"{chosen}: no flag can give its parameter {name}")
        raise MissingFlag(f"{config.flag(f'{prefix}_{name}')} is required by {chosen}")


def _call(factory: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    positional = [
        arguments.pop(name, parameter.default)
        for name, parameter in parameters_of(factory).items()
        if parameter.positional_only
    ]
    return factory(*positional, **arguments)


def args_namespace(config: Config, devices: Devices) -> Namespace:
    """Make a new flownet2-pytorch `args`, with lists for tuples: its datasets write into them."""
    flags = {f: to_plain(s.value) for f, s in config.settings.items() if s.value is not REQUIRED}
    for alias, flag in config.aliases.items():
        flags[alias] = flags.get(flag)
    return flownet2_args(flags, len(devices.gpus), on_cpu=devices.main.type == "cpu")


@contextmanager
def errors_of_slot(config: Config, slot: str) -> Iterator[None]:
    """Start a component's `UserError` with the flag to look at: its parameter's, or its slot's.

    An error that already has a slot is left as it is, so that no line names two flags.
    """
    try:
        yield
    except UserError as error:
        if error.slot is None:
            flag = config.flag(slot)
            if isinstance(config[slot], str):
                flag += f" {config[slot]}"
            if f"{slot}_{error.parameter}" in config.settings:
                flag = config.flag(f"{slot}_{error.parameter}")
            elif error.parameter:
                flag = f"--{error.parameter}"
            error.slot, error.context = slot, (flag, *error.context)
        raise
