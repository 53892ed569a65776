"""Random numbers from torch's global generator, which the engine seeds for each sample."""

import torch


def uniform(low: float, high: float) -> float:
    return low + (high - low) * torch.rand(()).item()


def bernoulli(probability: float) -> bool:
    """Return True with the given probability."""
    return uniform(0, 1) < probability


def randint(low: int, high: int) -> int:
    """Return a random integer from `low` to `high`, both included."""
    return int(torch.randint(low, high + 1, ()))
