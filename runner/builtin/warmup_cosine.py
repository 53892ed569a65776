import math
from typing import Annotated, Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runner.components.values import at_least, between


class WarmupCosine(LRScheduler):
    """A linear rise to the optimizer's rate, then half a cosine down over the rest of the run.

    Args:
        warmup: The length of the rise: a number of steps or, below 1, a share of the run.
        final_share: The last rate, as a share of the highest.
    """

    unit = "step"

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        warmup: Annotated[float, at_least(0)] = 0.05,
        final_share: Annotated[float, between(0, 1)] = 0.0,
    ) -> None:
        self.total_steps = total_steps
        self.warmup_steps = round(min(warmup * total_steps if warmup < 1 else warmup, total_steps))
        self.final_share = final_share
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        step, rise = self.last_epoch, self.warmup_steps
        if step < rise:
            share = (step + 1) / rise
        else:
            fallen = min((step - rise) / max(self.total_steps - rise, 1), 1)
            share = self.final_share + (1 - self.final_share) * (1 + math.cos(math.pi * fallen)) / 2
        return [rate * share for rate in self.base_lrs]
