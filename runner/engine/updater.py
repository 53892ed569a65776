"""From a loss to new weights: scaling, clipping and the optimizer's step."""

import copy
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch

from runner.config.config import Config
from runner.console import notice
from runner.engine.devices import Devices
from runner.engine.network import Network
from runner.engine.optimizers import NO_DECAY, trial_state
from runner.engine.schedule import Schedule
from runner.errors import UserError


class Updater:
    def __init__(
        self,
        config: Config,
        network: Network,
        optimizer: torch.optim.Optimizer,
        schedule: Schedule,
        devices: Devices,
    ) -> None:
        options = config.options
        self.optimizer, self.schedule = optimizer, schedule
        self._config, self._network, self._device = config, network, devices.main
        self._parameters = network.trained_parameters()
        scales = options.fp16 or options.amp == "fp16"
        self._scaler = torch.amp.GradScaler(devices.main.type, options.fp16_scale, enabled=scales)
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._reevaluates = closure is not None and closure.default is closure.empty  # LBFGS
        if self._reevaluates and (scales or devices.world.size > 1):
            obstacle = "fp16 cannot scale" if scales else "several processes cannot do in step"
            raise UserError(
                f"--optimizer {config['optimizer']}: it evaluates the loss several times in a "
                f"step, which {obstacle}"
            )

    @property
    def rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def backward(self, loss: torch.Tensor) -> None:
        self._scaler.scale(loss).backward()
        if self._network.fp32_copy:
            self._network.fp32_copy.take_gradients()

    def update(self, run_backward: Callable[[], torch.Tensor]) -> bool:
        """One step. False if the gradients overflowed, and nothing moved.

        Args:
            run_backward: Calls `backward` once or more, and returns the whole loss.
        """

        def compute_gradients() -> Any:
            self.optimizer.zero_grad()
            loss = run_backward()
            self._network.average_gradients()
            self._scaler.unscale_(self.optimizer)
            if limit := self._config.options.gradient_clip:
                torch.nn.utils.clip_grad_norm_(self._parameters.values(), limit)
            return loss

        if self._reevaluates:
            self.optimizer.step(compute_gradients)
        else:
            compute_gradients()
            scale = self._scaler.get_scale()
            self._scaler.step(self.optimizer)
            self._scaler.update()
            if self._scaler.get_scale() < scale:
                notice(f"The gradients overflowed: skipped a step, loss scale now {scale / 2:g}")
                return False
        if self._network.fp32_copy:
            self._network.fp32_copy.update_model()
        self.schedule.count("step")
        return True

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "names": self._names(),
            "schedule": self.schedule.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(
        self,
        state: dict[str, Any],
        changed: Collection[str],
        new_optimizer: bool,
        new_schedule: bool,
    ) -> None:
        """Go on from `state`, with the present values of the flags in `changed`."""
        if state["scaler"] and "fp16_scale" not in changed:
            self._scaler.load_state_dict(state["scaler"])
        if not new_optimizer:
            self._load_optimizer(state["optimizer"], state["names"], changed)
        if new_schedule:
            self.schedule.start_over()
        else:
            self.schedule.load_state_dict(state["schedule"], changed)

    def _names(self) -> list[str]:
        """The parameters' names, in the order in which the optimizer's state numbers them."""
        name_of = {parameter: name for name, parameter in self._parameters.items()}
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
        needed = trial_state(self._config, self._device) if given_anew else set()
        lacks_state = any(needed - state.keys() for state in by_name.values())
        if lacks_state or (self._reevaluates and names != present):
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
            group.update({k: v for k, v in earlier.items() if k != NO_DECAY} | kept)
        self.optimizer.load_state_dict(merged)
