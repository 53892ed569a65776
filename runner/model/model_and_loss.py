"""Model and loss as one module, so that each GPU computes the loss of its own samples."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal

import torch
from torch import nn
from torch.func import functional_call

from runner.hooks import LossHooks, hooks_of
from runner.model.feature_hooks import FeatureHooks
from runner.model.fp16 import to_float, to_half
from runner.samples import map_tensors
from runner.task import Task

#: "half" is a model in fp16; "bf16" and "fp16" are a model in fp32 under autocast.
Precision = Literal["fp32", "half", "bf16", "fp16"]
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def needs_target(loss: Any) -> bool:
    """Tell whether a loss, or a loss class, needs ground truth."""
    return bool(hooks_of(loss, LossHooks).needs_target)


def extras_for(
    loss: Any, inputs: Any, extras: Mapping[str, torch.Tensor]
) -> Mapping[str, torch.Tensor]:
    """Add the model's `inputs` to a batch's extras, but only for a loss that needs no target.

    Many other losses use the name `inputs` for the model's output.
    """
    return extras if needs_target(loss) else {**extras, "inputs": inputs}


@dataclass(frozen=True)
class ForwardOptions:
    """Options for one forward pass. DataParallel passes the object to each GPU unsplit.

    Args:
        predict: Whether to compute the task's prediction.
        detach_prediction: Whether to compute it without gradients.
        weights: Tensors to use in place of the parameters of the same names.
        feature_hooks: The hooks on the layers whose outputs are wanted.
    """

    predict: bool = True
    detach_prediction: bool = True
    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    feature_hooks: FeatureHooks | None = None


class ModelAndLoss(nn.Module):
    """Runs the model and then the loss. Without a loss or a target, it only predicts."""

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
        options: ForwardOptions | None = None,
    ) -> tuple[dict[str, torch.Tensor], Any, list[torch.Tensor]]:
        """Return the losses, each repeated once per sample, the prediction, and the features.

        DataParallel may split ten samples into 3, 3, 3 and 1. It splits `rows`, which has one entry
        per sample, in the same way, so the mean of the gathered losses weights each GPU correctly.
        """
        options, device_type = options or ForwardOptions(), rows.device.type
        weights = {name: w.to(attrgetter(name)(self.model)) for name, w in options.weights.items()}
        model_inputs = inputs
        if self.precision == "half" and device_type == "cpu":
            # Most CPUs convolve fp16 some 60 times slower, so the weights are cast for each call.
            weights = to_float(dict(self.model.named_parameters()) | weights)
        elif self.precision == "half":
            model_inputs = to_half(inputs)

        dtype = _AUTOCAST.get(self.precision)  # entered here: DataParallel's threads would lose it
        with torch.autocast(device_type, dtype) if dtype else nullcontext():
            if weights:
                named = {f"model.{name}": weight for name, weight in weights.items()}
                output = functional_call(_TaskCall(self.model, self._task), named, (model_inputs,))
            else:
                output = self._task.forward(self.model, model_inputs)
        output = to_float(output)  # for the loss: an error of 300, squared, overflows fp16
        features = options.feature_hooks.take() if options.feature_hooks else []

        losses = {}
        if self.loss is not None and (target is not None or not needs_target(self.loss)):
            extras = extras_for(self.loss, inputs, extras)
            losses = self._task.compute_loss(self.loss, output, target, extras)
        prediction = None
        if options.predict and options.detach_prediction:
            with torch.no_grad():
                prediction = map_tensors(torch.Tensor.detach, self._task.prediction(output))
        elif options.predict:
            prediction = self._task.prediction(output)
        repeated = {label: loss.mean().expand(len(rows)) for label, loss in losses.items()}
        return repeated, prediction, features


class _TaskCall(nn.Module):
    """`Task.forward` as a module, which `functional_call` needs."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self._task = model, task

    def forward(self, inputs: Any) -> Any:
        return self._task.forward(self.model, inputs)
