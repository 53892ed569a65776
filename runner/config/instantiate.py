"""Calling a component's constructor with its flags: how `--optimizer_lr` becomes `Adam(lr=...)`."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runner.compat import flownet2_args, takes_flownet2_args
from runner.components.signature import REQUIRED, parameters_of
from runner.components.text import to_plain
from runner.config.config import Config
from runner.errors import MissingFlag, UserError
from runner.runtime.devices import Devices
from runner.samples import Phase
from runner.task import Task


def build_task(config: Config) -> Task:
    flags = [flag for flag in parameters_of(config.task_class) if flag in config.settings]
    try:
        return config.task_class(**{flag: config[flag] for flag in flags})
    except UserError as error:
        error.slot, error.context = "task", (f"--{error.parameter or 'task'}", *error.context)
        raise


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
    if takes_flownet2_args(parameters):
        offered["is_cropped"] = config.slots[slot].phase == Phase.TRAINING
        if arguments.get("args") is None:
            offered["args"] = args or args_namespace(config, devices or Devices())
    for name, parameter in parameters.items():
        if name in offered:
            arguments[name] = offered[name]
        elif name not in arguments and parameter.default is REQUIRED:
            if parameter.type is None:
                raise UserError(f"{chosen}: no flag can give its parameter {name}")
            raise MissingFlag(f"{config.flag(f'{slot}_{name}')} is required by {chosen}")
    positional = [
        arguments.pop(name, parameter.default)
        for name, parameter in parameters.items()
        if parameter.positional_only
    ]

    try:
        with errors_of_slot(config, slot):
            return factory(*positional, **arguments)
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        # This is how torch's optimizers and schedulers refuse a setting. Elsewhere it is a bug.
        if not factory.__module__.startswith("torch.optim"):
            raise
        raise UserError(f"{chosen}: {error}") from None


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
            flag = f"{config.flag(slot)} {config[slot]}"
            if f"{slot}_{error.parameter}" in config.settings:
                flag = config.flag(f"{slot}_{error.parameter}")
            elif error.parameter:
                flag = f"--{error.parameter}"
            error.slot, error.context = slot, (flag, *error.context)
        raise
