"""Model and loss as one module, so that each GPU computes the loss of its own samples."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal

import torch
from torch import nn
from torch.func import functional_call

from runner.model.feature_hooks import FeatureHooks
from runner.model.fp16 import to_half
from runner.samples import map_tensors
from runner.task import Task

#: "half" is a model in fp16; "bf16" and "fp16" are a model in fp32 under autocast.
Precision = Literal["fp32", "half", "bf16", "fp16"]
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def needs_target(loss: Any) -> bool:
    """Of a loss or its class."""
    return bool(getattr(loss, "needs_target", True))


def extras_for(
    loss: Any, inputs: Any, extras: Mapping[str, torch.Tensor]
) -> Mapping[str, torch.Tensor]:
    """Other losses never get the inputs: many of them call the model's output `inputs`."""
    return extras if needs_target(loss) else {**extras, "inputs": inputs}


@dataclass(frozen=True)
class Request:
    """What a call is to do besides the usual. DataParallel hands it whole to each GPU.

    Args:
        predicts: Whether to work out the prediction.
        weights: Tensors to use in place of the parameters of these names.
        taps: The layers whose outputs are wanted.
    """

    predicts: bool = True
    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    taps: FeatureHooks | None = None


class ModelAndLoss(nn.Module):
    """Without a loss, or without a target that the loss needs, it only predicts."""

    def __init__(
        self, model: nn.Module, loss: nn.Module | None, task: Task, precision: Precision = "fp32"
    ) -> None:
        super().__init__()
        self.model = model
        self.loss = loss
        self.precision = precision
        self._task = task

    def forward(
        self,
        inputs: Any,
        target: Any,
        extras: Mapping[str, torch.Tensor],
        rows: torch.Tensor,
        attached: bool = False,
        request: Request | None = None,
    ) -> tuple[Any, ...]:
        """Each loss repeated once per sample, and the prediction, with gradients if `attached`.

        If the request has taps, their outputs follow.

        DataParallel may cut ten samples into 3, 3, 3 and 1. It cuts `rows`, one entry per sample
        on the main device, alike, so the mean of the gathered losses weighs each replica rightly.
        """
        request = request or Request()
        output = map_tensors(_widened, self._run_model(inputs, rows.device.type, request.weights))
        features = [request.taps.take()] if request.taps else []
        losses = {}
        if self.loss is not None and (target is not None or not needs_target(self.loss)):
            given = extras_for(self.loss, inputs, extras)
            losses = self._task.compute_loss(self.loss, output, target, given)
        with nullcontext() if attached else torch.no_grad():
            prediction = self._task.prediction(output) if request.predicts else None
        prediction = prediction if attached else map_tensors(torch.Tensor.detach, prediction)
        repeated = {label: loss.mean().expand(len(rows)) for label, loss in losses.items()}
        return repeated, prediction, *features

    def _run_model(self, inputs: Any, device_type: str, weights: Mapping[str, torch.Tensor]) -> Any:
        given = {name: new.to(attrgetter(name)(self.model)) for name, new in weights.items()}
        if self.precision == "half" and device_type == "cpu":
            # Most CPUs convolve halves some 60 times slower, so they are widened for each call.
            given = map_tensors(_widened, dict(self.model.named_parameters()) | given)
        elif self.precision == "half":
            inputs = to_half(inputs)
        # Entered here, since DataParallel's threads would forget the type.
        dtype = _AUTOCAST.get(self.precision)
        with torch.autocast(device_type, dtype) if dtype else nullcontext():
            if not given:
                return self._task.forward(self.model, inputs)
            named = {f"model.{name}": weight for name, weight in given.items()}
            return functional_call(_TaskCall(self.model, self._task), named, (inputs,))


class _TaskCall(nn.Module):
    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self._task = model, task

    def forward(self, inputs: Any) -> Any:
        return self._task.forward(self.model, inputs)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """Losses are computed in fp32: an error of 300 squared overflows half precision."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
