from typing import Self

import torch
from torch import Tensor

from runner import Batch
from runner_flow.ops import length


class EPE:
    """End-point error in pixels: each image's mean over its valid pixels, averaged over images."""

    higher_is_better: bool | None = False

    def __init__(self) -> None:
        self._total = 0.0
        self._images = 0

    def update(self, prediction: Tensor, batch: Batch) -> None:
        valid = batch.extras["valid"]
        errors = length(prediction - batch.target)[:, 0].masked_fill(~valid, 0)
        counts = valid.sum((1, 2))
        means = (errors.sum((1, 2)) / counts)[counts > 0].tolist()
        self._total += sum(means)
        self._images += len(means)

    def merge(self, other: Self) -> None:
        self._total += other._total
        self._images += other._images

    def compute(self) -> float | None:
        return self._total / self._images if self._images else None


class ZeroFlowEPE(EPE):
    """The EPE of predicting no motion at all: what a model has to beat."""

    higher_is_better = None

    def update(self, prediction: Tensor, batch: Batch) -> None:
        super().update(torch.zeros_like(prediction), batch)
