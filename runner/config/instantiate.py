"""Calling the chosen constructors."""

import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from runner.compat import flownet2_args
from runner.components.signature import REQUIRED, parameters_of, takes_flownet2_args
from runner.components.text import to_plain
from runner.config.config import Config
from runner.errors import UserError
from runner.runtime.devices import Devices
from runner.task import Task


def build_task(config: Config) -> Task:
    flags = [flag for flag in parameters_of(config.task_class) if flag in config.settings]
    try:
        return config.task_class(**{flag: config[flag] for flag in flags})
    except UserError as error:
        raise UserError(f"--{error.parameter or 'task'}: {error}") from None


def build(config: Config, slot: str, devices: Devices | None = None, /, **injected: Any) -> Any:
    """The slot's component, from its flags and from what its signature asks the engine for."""
    factory = config.factories[slot]
    if factory is None:
        raise UserError(
            f"--{slot} is required, since --task {config['task']} has no default for it"
        )
    offered = {name: config[name] for name in config.task_class.shared_options} | injected
    if config.slots[slot].kind != "dataset":
        offered = config.all_facts | offered
    arguments = dict(config.choice(slot).parameters)
    args = offered.pop("args", None)
    if takes_flownet2_args(factory):
        offered["is_cropped"] = config.slots[slot].phase == "training"
        if arguments.get("args") is None:
            offered["args"] = args or args_namespace(config, devices or Devices())
    parameters = parameters_of(factory)
    for name, parameter in parameters.items():
        if name in offered:
            arguments[name] = offered[name]
        elif name not in arguments and parameter.default is REQUIRED:
            if parameter.type is None:
                raise UserError(f"--{slot} {config[slot]}: no flag can give its parameter {name}")
            raise UserError(f"--{slot}_{name} is required by --{slot} {config[slot]}")
    positional = [
        arguments.pop(name, parameter.default)
        for name, parameter in parameters.items()
        if parameter.positional_only
    ]
    try:
        return factory(*positional, **arguments)
    except UserError as error:
        raise blamed(error, config, slot) from None
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        # This is how torch's optimizers and schedulers refuse a setting. Elsewhere it is a bug.
        if not factory.__module__.startswith("torch.optim"):
            raise
        raise UserError(f"--{slot} {config[slot]}: {error}") from None


def args_namespace(config: Config, devices: Devices) -> Namespace:
    """Make a new flownet2-pytorch `args`, with lists for tuples: its datasets write into them."""
    flags = {f: to_plain(s.value) for f, s in config.settings.items() if s.value is not REQUIRED}
    return flownet2_args(flags, len(devices.gpus), on_cpu=devices.main.type == "cpu")


def blamed(error: UserError, config: Config, slot: str) -> UserError:
    """A component's error, starting with the flag that the user should look at."""
    slot = error.slot or slot
    flag = f"--{slot} {config[slot]}"
    if error.parameter:
        is_slot_flag = f"{slot}_{error.parameter}" in config.settings
        flag = f"--{slot}_{error.parameter}" if is_slot_flag else f"--{error.parameter}"
    return type(error)(f"{flag}: {error}")


@contextmanager
def speaking_of(slots: Mapping[str, str]) -> Iterator[None]:
    """For code that knows only the usual slots: its errors name these in their place."""
    try:
        yield
    except UserError as error:
        usual = rf"(?<![\w/-])--({'|'.join(slots)})(?![a-z])"
        raise UserError(re.sub(usual, lambda flag: f"--{slots[flag[1]]}", str(error))) from None
