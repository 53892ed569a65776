"""Model and loss as one module, so that each GPU computes the loss of its own samples."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from runner.samples import map_tensors
from runner.task import Task


class ModelAndLoss(nn.Module):
    """Without a loss, or without a target, it only predicts."""

    def __init__(self, model: nn.Module, loss: nn.Module | None, task: Task) -> None:
        super().__init__()
        self.model = model
        self.loss = loss
        self._task = task

    def forward(
        self, inputs: Any, target: Any, extras: Mapping[str, torch.Tensor], rows: torch.Tensor
    ) -> tuple[dict[str, torch.Tensor], Any]:
        """Each loss repeated once per sample, and the prediction.

        DataParallel may cut ten samples into 3, 3, 3 and 1. It cuts `rows`, one entry per sample,
        alike, so the mean of the gathered losses weighs each replica by its share.
        """
        output = map_tensors(_widened, self._task.forward(self.model, inputs))
        losses = {}
        if self.loss is not None and target is not None:
            losses = self._task.compute_loss(self.loss, output, target, extras)
        with torch.no_grad():
            prediction = map_tensors(torch.Tensor.detach, self._task.prediction(output))
        return {label: loss.mean().expand(len(rows)) for label, loss in losses.items()}, prediction


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """Losses are computed in fp32: an error of 300 squared overflows half precision."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
