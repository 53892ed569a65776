"""From a loss to new weights: scaling, clipping, the optimizer's step and the rate's schedule."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch

from runner.config.options import Options
from runner.engine.network import Network
from runner.errors import UserError

LOWEST_SCHEDULED_RATE = 1e-6


class Updater:
    def __init__(
        self, network: Network, optimizer: torch.optim.Optimizer, options: Options
    ) -> None:
        self.optimizer = optimizer
        self._options = options
        self._parameters = network.trained_parameters()
        self._fp32_copy = network.fp32_copy
        device = self._parameters[0].device.type
        self._scaler = torch.amp.GradScaler(device, options.fp16_scale, enabled=options.fp16)
        self._updates = 0
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._reevaluates = closure is not None and closure.default is closure.empty  # LBFGS
        if self._reevaluates and options.fp16:
            raise UserError(
                f"--optimizer {type(optimizer).__name__}: it evaluates the loss several times "
                "in a step, which --fp16 cannot scale; leave out one of them"
            )

    @property
    def rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def backward(self, loss: torch.Tensor) -> None:
        self._scaler.scale(loss).backward()
        if self._fp32_copy:
            self._fp32_copy.take_gradients()

    def update(self, run_backward: Callable[[], torch.Tensor]) -> None:
        """One step. `run_backward` calls `backward` once or more, and returns the whole loss."""

        def compute_gradients() -> Any:
            self.optimizer.zero_grad()
            loss = run_backward()
            self._scaler.unscale_(self.optimizer)
            if self._options.gradient_clip:
                torch.nn.utils.clip_grad_norm_(self._parameters, self._options.gradient_clip)
            return loss

        if self._reevaluates:
            self.optimizer.step(compute_gradients)
        else:
            compute_gradients()
            scale = self._scaler.get_scale()
            self._scaler.step(self.optimizer)
            self._scaler.update()
            if self._scaler.get_scale() < scale:  # the gradients overflowed, and nothing moved
                return
        if self._fp32_copy:
            self._fp32_copy.update_model()
        self._updates += 1
        self._follow_schedule()

    def _follow_schedule(self) -> None:
        frequency = self._options.schedule_lr_frequency
        if frequency and self._updates % frequency == 0:
            for group in self.optimizer.param_groups:
                floor = min(group["lr"], LOWEST_SCHEDULED_RATE)
                group["lr"] = max(group["lr"] / self._options.schedule_lr_fraction, floor)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "updates": self._updates,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Copied, or the optimizer would keep the checkpoint's file mapped for the whole run.
        self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self._updates = state["updates"]
