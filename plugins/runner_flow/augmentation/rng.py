"""Draws from torch's generator, which the engine seeds for each sample."""

import torch


def uniform(low: float, high: float) -> float:
    return low + (high - low) * torch.rand(()).item()


def happens(chance: float) -> bool:
    return uniform(0, 1) < chance


def whole_number(low: int, high: int) -> int:
    """Both ends included."""
    return int(torch.randint(low, high + 1, ()))
