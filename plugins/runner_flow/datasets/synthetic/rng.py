"""A batched random number generator for rendering many scenes at once."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class BatchedRNG:
    """Draws random numbers for a batch of scenes, each scene from its own generator.

    All `count` numbers per scene are drawn up front, and reach the device in one copy. Every method
    returns a tensor of B×`shape`.
    """

    def __init__(
        self, generators: Sequence[np.random.Generator], count: int, device: torch.device
    ) -> None:
        drawn = torch.from_numpy(np.stack([g.random(count, np.float32) for g in generators]))
        drawn = drawn.pin_memory() if device.type == "cuda" else drawn
        self._remaining = drawn.to(device, non_blocking=True)

    def rand(self, *shape: int) -> Tensor:
        """Sample uniformly from [0, 1)."""
        taken, self._remaining = self._remaining.tensor_split([math.prod(shape)], dim=1)
        return taken.unflatten(1, shape)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        """Sample uniformly from [low, high)."""
        return low + (high - low) * self.rand(*shape)

    def log_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        """Sample from [low, high), uniformly in the logarithm."""
        return self.uniform(math.log(low), math.log(high), *shape).exp()

    def normal(self, *shape: int) -> Tensor:
        """Sample from a standard normal distribution whose far tails are cut off."""
        return math.sqrt(2) * self.uniform(-0.999, 0.999, *shape).erfinv()

    def bernoulli(self, probability: float, *shape: int) -> Tensor:
        """Sample booleans that are true with the given probability."""
        return self.rand(*shape) < probability

    def randint(self, count: int, *shape: int) -> Tensor:
        """Sample integers from 0 to `count` - 1."""
        return (self.rand(*shape) * count).long().clamp_max(count - 1)

    def unit_complex(self, *shape: int) -> Tensor:
        """Sample complex numbers of magnitude 1."""
        return (1j * math.tau * self.rand(*shape)).exp()

    def complex_normal(self, *shape: int) -> Tensor:
        """Sample complex numbers whose real and imaginary parts are normal."""
        return torch.view_as_complex(self.normal(*shape, 2))
