"""The 1cycle and cyclical learning-rate schedules."""

from typing import Annotated, Any

import numpy as np
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runner.compat import renamed
from runner.components.values import Rule, at_least, between
from runner.errors import UserError

Momentum = Annotated[float, Rule("from 0 to below 1", lambda value: 0 <= value < 1)]
_EPSILON = 1e-9  # keeps rounding errors from falling just short of a cycle's end


def set_momentum(optimizer: Optimizer, momentum: float) -> None:
    """Set the momentum, or Adam's beta1, of every parameter group."""
    for group in optimizer.param_groups:
        if "betas" in group:
            group["betas"] = (momentum, *group["betas"][1:])
        elif "momentum" in group:
            group["momentum"] = momentum


@renamed(
    final_share="final_fraction", highest_momentum="max_momentum", lowest_momentum="min_momentum"
)
class Cyclical(LRScheduler):
    """1cycle schedule (Smith, 2018): learning rate goes up then down, momentum down then up.

    Args:
        divisor: A cycle starts at the optimizer's rate / divisor, rises to that rate, and returns.
        final_fraction: The last fraction of a cycle, in which the rate falls to rate / divisor².
        max_momentum: The momentum, or Adam's beta1, at the low learning rates.
        min_momentum: The momentum at the highest learning rate.
        cycle_epochs: The length of a cycle, which may be fractional. By default the whole run.
    """

    unit = "step"

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        steps_per_epoch: int,
        divisor: Annotated[float, between(1, 1e9)] = 10.0,
        final_fraction: Annotated[float, between(0, 0.99)] = 0.1,
        max_momentum: Momentum = 0.95,
        min_momentum: Momentum = 0.85,
        cycle_epochs: Annotated[float, at_least(0.001)] | None = None,
    ) -> None:
        if min_momentum > max_momentum:
            raise UserError("it is above the maximum momentum", parameter="min_momentum")
        self._total_steps, self._steps_per_epoch = total_steps, steps_per_epoch
        self._cycle_epochs = cycle_epochs
        self._knots = [0, (1 - final_fraction) / 2, 1 - final_fraction, 1]
        self._factors = [1 / divisor, 1, 1 / divisor, 1 / divisor**2]
        self._momenta = [max_momentum, min_momentum, max_momentum, max_momentum]
        # Counted up step by step, since a later stage's epochs may have another number of steps.
        self.epochs = 0.0
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        self.epochs += 1 / self._steps_per_epoch if self.last_epoch else 0
        return self._apply_position()

    def keep_place(self, earlier: dict[str, Any]) -> None:
        """Restore the epoch count from the `earlier` state on resuming, and update the rates."""
        # Replaying the steps is not enough: it assumes this stage's epoch length throughout.
        self.epochs = earlier["epochs"]
        for group, rate in zip(self.optimizer.param_groups, self._apply_position(), strict=True):
            group["lr"] = rate

    def _apply_position(self) -> list[Any]:
        """Set the momentum for the current position in the cycle, and return the learning rates."""
        position = self.last_epoch / self._total_steps
        if self._cycle_epochs:
            position = max((self.epochs / self._cycle_epochs + _EPSILON) % 1 - _EPSILON, 0)
        set_momentum(self.optimizer, float(np.interp(position, self._knots, self._momenta)))
        factor = float(np.interp(position, self._knots, self._factors))
        return [rate * factor for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {key: vars(self)[key] for key in ("last_epoch", "base_lrs", "epochs", "_last_lr")}
