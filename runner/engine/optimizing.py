"""One optimizer with its schedule, and how their state carries over."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from runner.config.config import Config
from runner.console import notice
from runner.engine.optimizers import BIASES, NO_DECAY, trial_state
from runner.engine.schedule import Schedule
from runner.introspection import signature_of


class Optimizing:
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
