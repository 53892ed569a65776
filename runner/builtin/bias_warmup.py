from typing import Annotated, Any

from torch.optim import Optimizer

from runner.builtin.cyclical import Momentum, set_momentum
from runner.builtin.warmup_cosine import WarmupCosine
from runner.components.values import at_least, between


class BiasWarmup(WarmupCosine):
    """WarmupCosine, in whose warm-up the biases' rate falls and the momentum rises.

    Args:
        bias_factor: The biases start at the optimizer's rate times this.
        first_momentum: Where the momentum, or Adam's first beta, starts on its way to the
            optimizer's.
    """

    separates_biases = True

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        warmup: Annotated[float, at_least(0)] = 0.05,
        final_share: Annotated[float, between(0, 1)] = 0.01,
        bias_factor: Annotated[float, between(0, 1000)] = 10.0,
        first_momentum: Momentum = 0.8,
    ) -> None:
        self.bias_factor, self.first_momentum = bias_factor, first_momentum
        super().__init__(optimizer, total_steps, warmup, final_share)

    def get_lr(self) -> list[Any]:
        rates, defaults = super().get_lr(), self.optimizer.defaults
        left = max(1 - self.last_epoch / self.warmup_steps, 0) if self.warmup_steps else 0
        if usual := defaults["betas"][0] if "betas" in defaults else defaults.get("momentum"):
            set_momentum(self.optimizer, usual + left * (min(self.first_momentum, usual) - usual))
        return [
            base * (1 + left * (self.bias_factor - 1)) if left and group.get("biases") else rate
            for group, base, rate in zip(
                self.optimizer.param_groups, self.base_lrs, rates, strict=True
            )
        ]
