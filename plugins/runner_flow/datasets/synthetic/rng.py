import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class Dice:
    """Random numbers for a batch of scenes. A scene's own depend on its generator alone.

    They are all drawn ahead and reach the device in one copy. Each result is B×`shape`.
    """

    def __init__(
        self, generators: Sequence[np.random.Generator], supply: int, device: torch.device
    ) -> None:
        drawn = torch.from_numpy(np.stack([g.random(supply, np.float32) for g in generators]))
        drawn = drawn.pin_memory() if device.type == "cuda" else drawn
        self._left = drawn.to(device, non_blocking=True)

    def share(self, *shape: int) -> Tensor:
        """From 0 to below 1."""
        taken, self._left = self._left.tensor_split([math.prod(shape)], dim=1)
        return taken.unflatten(1, shape)

    def between(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * self.share(*shape)

    def factor(self, low: float, high: float, *shape: int) -> Tensor:
        """With an even logarithm."""
        return self.between(math.log(low), math.log(high), *shape).exp()

    def normal(self, *shape: int) -> Tensor:
        return math.sqrt(2) * self.between(-0.999, 0.999, *shape).erfinv()

    def happens(self, chance: float, *shape: int) -> Tensor:
        return self.share(*shape) < chance

    def pick(self, count: int, *shape: int) -> Tensor:
        return (self.share(*shape) * count).long().clamp_max(count - 1)

    def direction(self, *shape: int) -> Tensor:
        """Complex, of length 1."""
        return (1j * math.tau * self.share(*shape)).exp()

    def scatter(self, *shape: int) -> Tensor:
        """Complex, with normal parts."""
        return torch.view_as_complex(self.normal(*shape, 2))
