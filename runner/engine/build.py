"""Calling the chosen constructors."""

from typing import Any

import torch
from torch import nn

from runner.components.signature import REQUIRED, parameters_of
from runner.config.config import Config
from runner.console import notice, warn
from runner.engine.checkpoints import Checkpoint, load_weights
from runner.errors import UserError
from runner.task import Task


def build_task(config: Config) -> Task:
    flags = [flag for flag in parameters_of(config.task_class) if flag in config.settings]
    try:
        return config.task_class(**{flag: config[flag] for flag in flags})
    except UserError as error:
        raise UserError(f"--{error.parameter or 'task'}: {error}") from None


def build(config: Config, slot: str, /, **injected: Any) -> Any:
    """The slot's component, from its flags and from what its signature asks the engine for."""
    factory = config.factories[slot]
    assert factory
    offered = {name: config[name] for name in config.task_class.shared_options} | injected
    arguments = dict(config.choice(slot).parameters)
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


def blamed(error: UserError, config: Config, slot: str) -> UserError:
    """A component's error, starting with the flag that the user should look at."""
    flag = f"--{slot} {config[slot]}"
    if error.parameter:
        is_slot_flag = f"{slot}_{error.parameter}" in config.settings
        flag = f"--{slot}_{error.parameter}" if is_slot_flag else f"--{error.parameter}"
    return type(error)(f"{flag}: {error}")


def build_model(config: Config, checkpoint: Checkpoint | None, trains: bool) -> nn.Module:
    model: nn.Module = build(config, "model")
    count = sum(parameter.numel() for parameter in model.parameters())
    notice(f"{config['model']}: {count:,} parameters")
    if checkpoint:
        try:
            load_weights(model, checkpoint, config["model"])
        except UserError as error:
            held = config.task_class.recognise(checkpoint.weights)
            held_name = checkpoint.config.get("model") or (held and held.name)
            if held_name and held_name != config["model"]:
                raise UserError(
                    f"{checkpoint}: it holds {held_name} weights, which do not fit --model "
                    f"{config['model']}; leave out --model, or name another file"
                ) from error
            raise
        notice(f"Weights from {checkpoint.path} (epoch {checkpoint.epoch})")
    elif count and not trains:
        warn(
            f"{config['model']} has RANDOM WEIGHTS, so its output means nothing. "
            "Load trained ones with --resume or --weights."
        )
    return model


def build_optimizer(
    config: Config, model: nn.Module, parameters: list[nn.Parameter]
) -> torch.optim.Optimizer:
    chosen = f"--optimizer {config['optimizer']}"
    if not parameters:
        raise UserError(f"--model {config['model']}: it has no parameters to train")
    try:
        optimizer: torch.optim.Optimizer = build(config, "optimizer", params=parameters)
    except (ValueError, RuntimeError) as error:
        # This is how torch's optimizers refuse a setting. From any other, it may be a bug.
        if not config.factories["optimizer"].__module__.startswith("torch.optim"):
            raise
        raise UserError(f"{chosen}: {error}") from None
    if isinstance(optimizer, torch.optim.SparseAdam):
        dense = [m for m in model.modules() if any(True for _ in m.parameters(recurse=False))]
        if not all(getattr(module, "sparse", False) for module in dense):
            raise UserError(f"{chosen}: it takes only sparse gradients, and the model's are dense")
    return optimizer
