"""Building the optimizer, and finding out before training whether it will work."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from runner.config.config import Config
from runner.config.instantiate import build
from runner.console import notice, warn
from runner.errors import UserError
from runner.introspection import signature_of
from runner.optim.scheduler import Schedule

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


class ScheduledOptimizer:
    """An optimizer.

    Args:
        config: With its flags in the usual slots.
        slots: Those that they really have, by the usual ones' names.
        parameters: What it trains, by name.
    """

    def __init__(
        self,
        config: Config,
        slots: Mapping[str, str],
        parameters: Mapping[str, nn.Parameter],
        optimizer: torch.optim.Optimizer,
        schedule: Schedule,
    ) -> None:
        self._config, self._slots = config, slots
        self.parameters, self.optimizer, self.schedule = parameters, optimizer, schedule
        closure = signature_of(optimizer.step).parameters.get("closure")
        self.reevaluates = closure is not None and closure.default is closure.empty  # LBFGS

    @property
    def rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "names": self._names(),
            "schedule": self.schedule.state_dict(),
        }

    def load_state_dict(
        self,
        state: Mapping[str, Any],
        changed: Collection[str],
        new_optimizer: bool,
        new_schedule: bool,
        anew: Sequence[str],
    ) -> None:
        """See `Updater.load_state_dict`."""
        if self._slots["optimizer"] != "optimizer":
            changed = [
                usual + flag.removeprefix(slot)
                for usual, slot in self._slots.items()
                for flag in changed
                if flag == slot or flag.startswith(f"{slot}_")
            ]
            new_optimizer = "optimizer" in changed
        if not new_optimizer:
            names = ["" if name.startswith(tuple(anew)) else name for name in state["names"]]
            self._load_optimizer(state["optimizer"], names, changed)
        if new_schedule:
            self.schedule.start_over()
        else:
            self.schedule.load_state_dict(state["schedule"], changed)

    def _names(self) -> list[str]:
        """The parameters' names, in the order in which the optimizer's state numbers them."""
        name_of = {parameter: name for name, parameter in self.parameters.items()}
        return [name_of[p] for group in self.optimizer.param_groups for p in group["params"]]

    def _load_optimizer(
        self, stored: dict[str, Any], names: list[str], changed: Collection[str]
    ) -> None:
        """By name, so that it carries over when other parameters are frozen than before."""
        merged, present = self.optimizer.state_dict(), self._names()
        by_name = {names[number]: state for number, state in stored["state"].items()}
        slot = self._config.slots["optimizer"]
        given_anew = [self._config.settings[f].parameter.name for f in changed if slot.owns(f)]
        # A flag such as amsgrad calls for more state, and LBFGS has one for all parameters.
        device = next(iter(self.parameters.values())).device
        needed = trial_state(self._config, device) if given_anew else set()
        lacks_state = any(needed - state.keys() for state in by_name.values())
        if lacks_state or (self.reevaluates and names != present):
            notice("The optimizer's state does not fit its new settings, and starts anew")
        else:
            # Copied, or the optimizer would keep the checkpoint's file mapped for the whole run.
            merged["state"] |= {
                number: copy.deepcopy(by_name[name])
                for number, name in enumerate(present)
                if name in by_name
            }
        for number, group in enumerate(merged["param_groups"]):
            kept = {k: group[k] for k in ("params", "weight_decay", *given_anew) if k in group}
            earlier = stored["param_groups"][min(number, len(stored["param_groups"]) - 1)]
            group.update({k: v for k, v in earlier.items() if k not in (NO_DECAY, BIASES)} | kept)
        self.optimizer.load_state_dict(merged)
