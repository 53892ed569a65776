"""A cosine learning-rate schedule with linear warm-up."""

import math
from typing import Annotated, Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runner.compat import renamed
from runner.components.values import at_least, between

#: The keys under which checkpoints store these attributes, here and in BiasWarmup.
_STORED_NAMES = {"final_fraction": "final_share", "warmup_momentum": "first_momentum"}


@renamed(final_share="final_fraction")
class WarmupCosine(LRScheduler):
    """Linear warm-up to the optimizer's learning rate, then cosine decay to the end of the run.

    Args:
        warmup: The length of the warm-up: a number of steps or, below 1, a fraction of the run.
        final_fraction: The last learning rate, as a fraction of the highest.
    """

    unit = "step"

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        warmup: Annotated[float, at_least(0)] = 0.05,
        final_fraction: Annotated[float, between(0, 1)] = 0.0,
    ) -> None:
        self.total_steps = total_steps
        self.warmup_steps = round(min(warmup * total_steps if warmup < 1 else warmup, total_steps))
        self.final_fraction = final_fraction
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        step, warmup = self.last_epoch, self.warmup_steps
        if step < warmup:
            factor = (step + 1) / warmup
        else:
            progress = min((step - warmup) / max(self.total_steps - warmup, 1), 1)
            final = self.final_fraction
            factor = final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2
        return [rate * factor for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {_STORED_NAMES.get(name, name): v for name, v in super().state_dict().items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        names = {stored: name for name, stored in _STORED_NAMES.items()}
        super().load_state_dict({names.get(key, key): v for key, v in state_dict.items()})
