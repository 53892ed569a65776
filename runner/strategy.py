"""A strategy is one training step. The engine keeps precision, accumulation and processes."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import nn

from runner.samples import Batch

#: Batch means by label. The first is minimised; all are logged.
Losses = Mapping[str, torch.Tensor]


class Step(Protocol):
    """What the engine offers a strategy for one training step."""

    #: Counted from 1 over the whole run.
    number: int
    #: For hooks and for its parameters. To run it, call `forward`.
    model: nn.Module

    def forward(self, batch: Batch) -> tuple[dict[str, torch.Tensor], Any]:
        """The run's losses and the prediction, both with gradients."""

    def update(self, losses_of: Callable[[Batch], Losses]) -> None:
        """Call `losses_of` on each of the step's batches, and move the weights once."""


class Strategy:
    """The supervised step. A class of your own needs only `take_step`."""

    def take_step(self, step: Step) -> None:
        step.update(lambda batch: step.forward(batch)[0])

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values that a resumed run gets back."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
