"""YOLO's learning-rate schedule, with a separate warm-up for the biases."""

from typing import Annotated, Any

from torch.optim import Optimizer

from runner.builtin.cyclical import Momentum, set_momentum
from runner.builtin.warmup_cosine import WarmupCosine
from runner.compat import renamed
from runner.components.values import at_least, between


@renamed(final_share="final_fraction", first_momentum="warmup_momentum")
class BiasWarmup(WarmupCosine):
    """YOLO's schedule: warm-up, then cosine decay. In warm-up the bias rate falls, momentum rises.

    Args:
        bias_factor: The biases start at the optimizer's learning rate times this.
        warmup_momentum: The momentum, or Adam's beta1, at the start. It rises to the optimizer's.
    """

    separates_biases = True

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        warmup: Annotated[float, at_least(0)] = 0.05,
        final_fraction: Annotated[float, between(0, 1)] = 0.01,
        bias_factor: Annotated[float, between(0, 1000)] = 10.0,
        warmup_momentum: Momentum = 0.8,
    ) -> None:
        self.bias_factor, self.warmup_momentum = bias_factor, warmup_momentum
        super().__init__(optimizer, total_steps, warmup, final_fraction)

    def get_lr(self) -> list[Any]:
        rates, defaults = super().get_lr(), self.optimizer.defaults
        left = max(1 - self.last_epoch / self.warmup_steps, 0) if self.warmup_steps else 0
        if final := defaults["betas"][0] if "betas" in defaults else defaults.get("momentum"):
            set_momentum(self.optimizer, final + left * (min(self.warmup_momentum, final) - final))
        for index, group in enumerate(self.optimizer.param_groups):
            if left and group.get("biases"):
                rates[index] = self.base_lrs[index] * (1 + left * (self.bias_factor - 1))
        return rates
