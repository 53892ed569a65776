"""Building the optimizer, and finding out before training whether it will work."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from runner.config.config import Config
from runner.console import warn
from runner.engine.build import build
from runner.errors import UserError

#: Marks the optimizer's group of biases and norms.
NO_DECAY = "no_decay"
#: Marks a group of biases alone, which a scheduler asks for with `separates_biases`.
BIASES = "biases"


def build_optimizer(
    config: Config, model: nn.Module, parameters: Mapping[str, nn.Parameter]
) -> torch.optim.Optimizer:
    chosen = f"--optimizer {config['optimizer']}"
    if not parameters:
        culprit = "--freeze" if config.options.freeze else f"--model {config['model']}"
        raise UserError(f"{culprit}: there are no parameters to train")
    groups: list[Any] = list(parameters.values())
    device = groups[0].device
    decays = config.choice("optimizer").parameters.get("weight_decay")
    if config.options.no_bias_decay and not decays:
        warn(f"--no_bias_decay has no effect, since {chosen} has no weight decay in this run")
    elif config.options.no_bias_decay:
        groups = [
            {"params": [parameter for parameter in groups if parameter.ndim > 1]},
            {"params": [p for p in groups if p.ndim <= 1], "weight_decay": 0.0, NO_DECAY: True},
        ]
    if getattr(config.factories["scheduler"], "separates_biases", False):
        groups = _biases_apart(groups, {p for n, p in parameters.items() if n.endswith(".bias")})
    optimizer: torch.optim.Optimizer = build(config, "optimizer", params=groups)
    if isinstance(optimizer, torch.optim.SparseAdam):
        owners = [module for module in model.modules() if [*module.parameters(recurse=False)]]
        if not all(getattr(module, "sparse", False) for module in owners):
            raise UserError(f"{chosen}: it takes only sparse gradients, and the model's are dense")
    trial_state(config, device)
    return optimizer


def _biases_apart(groups: list[Any], biases: set[nn.Parameter]) -> list[Any]:
    *first, last = groups if isinstance(groups[0], dict) else [{"params": groups}]
    others = last | {"params": [p for p in last["params"] if p not in biases]}
    return [
        *first,
        others,
        last | {"params": [p for p in last["params"] if p in biases], BIASES: True},
    ]


def trial_state(config: Config, device: torch.device) -> set[str]:
    """What one of torch's optimizers keeps for a parameter, from one step on a toy.

    They check many settings only when they first step. Other optimizers are not tried, since they
    may want more than a toy can offer.
    """
    factory = config.factories["optimizer"]
    if not factory.__module__.startswith("torch.optim") or factory is torch.optim.SparseAdam:
        return set()
    toy = nn.Parameter(torch.ones(2, 2, device=device))
    optimizer = build(config, "optimizer", params=[toy])

    def evaluate() -> torch.Tensor:
        optimizer.zero_grad()
        loss = toy.square().sum()
        loss.backward()
        return loss

    try:
        optimizer.step(evaluate)
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        raise UserError(f"--optimizer {config['optimizer']}: its step fails: {error}") from None
    return set(optimizer.state[toy])
