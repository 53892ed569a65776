from typing import Annotated, Any

import numpy as np
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runner.components.values import Rule, at_least, between
from runner.errors import UserError

Momentum = Annotated[float, Rule("from 0 to below 1", lambda value: 0 <= value < 1)]
#: Sums of fractions of an epoch must not fall just short of a cycle's end.
_ROUNDING = 1e-9


def set_momentum(optimizer: Optimizer, momentum: float) -> None:
    for group in optimizer.param_groups:
        if "betas" in group:
            group["betas"] = (momentum, *group["betas"][1:])
        elif "momentum" in group:
            group["momentum"] = momentum


class Cyclical(LRScheduler):
    """The rate rises and falls while the momentum does the opposite (Smith, 2018).

    Args:
        divisor: A cycle starts at the optimizer's rate divided by this, rises to that rate and
            returns.
        final_share: The share of a cycle that is left after that, in which the rate is divided
            once more.
        highest_momentum: At the low rates. For Adam it is the first beta.
        lowest_momentum: At the highest rate.
        cycle_epochs: A cycle's length, which may be a fraction. By default there is one cycle.
    """

    unit = "step"

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        steps_per_epoch: int,
        divisor: Annotated[float, between(1, 1e9)] = 10.0,
        final_share: Annotated[float, between(0, 0.99)] = 0.1,
        highest_momentum: Momentum = 0.95,
        lowest_momentum: Momentum = 0.85,
        cycle_epochs: Annotated[float, at_least(0.001)] | None = None,
    ) -> None:
        if lowest_momentum > highest_momentum:
            raise UserError("it is above the highest momentum", parameter="lowest_momentum")
        self._total_steps, self._steps_per_epoch = total_steps, steps_per_epoch
        self._cycle_epochs = cycle_epochs
        self._corners = [0, (1 - final_share) / 2, 1 - final_share, 1]
        self._shares = [1 / divisor, 1, 1 / divisor, 1 / divisor**2]
        self._momenta = [highest_momentum, lowest_momentum, highest_momentum, highest_momentum]
        # Counted up step by step, since a later stage's epochs may have another number of steps.
        self.epochs = 0.0
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        self.epochs += 1 / self._steps_per_epoch if self.last_epoch else 0
        return self._settle()

    def keep_place(self, earlier: dict[str, Any]) -> None:
        """After a resume has replayed its steps, which took all for those of the present stage."""
        self.epochs = earlier["epochs"]
        for group, rate in zip(self.optimizer.param_groups, self._settle(), strict=True):
            group["lr"] = rate

    def _settle(self) -> list[Any]:
        """Set the momentum for this place in the cycle, and return the rates."""
        place = self.last_epoch / self._total_steps
        if self._cycle_epochs:
            place = max((self.epochs / self._cycle_epochs + _ROUNDING) % 1 - _ROUNDING, 0)
        set_momentum(self.optimizer, float(np.interp(place, self._corners, self._momenta)))
        share = float(np.interp(place, self._corners, self._shares))
        return [rate * share for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {key: vars(self)[key] for key in ("last_epoch", "base_lrs", "epochs", "_last_lr")}
