"""Model and loss as one module, so that each GPU computes the loss of its own samples."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, Literal

import torch
from torch import nn
from torch.func import functional_call

from runner.components.kinds import requires_target
from runner.console import warn
from runner.hooks import needs_target
from runner.introspection import named_parameters
from runner.model.feature_hooks import FeatureHooks
from runner.model.fp16 import to_float, to_half
from runner.model.onnx_model import OnnxModel
from runner.outputs import NamedOutputs, as_named_outputs, gatherable, own_losses
from runner.samples import map_tensors
from runner.strategy import Targets
from runner.task import Task, passes_targets

#: "half" is a model in fp16; "bf16" and "fp16" are a model in fp32 under autocast.
Precision = Literal["fp32", "half", "bf16", "fp16"]
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def extras_for(
    loss: Any, inputs: Any, extras: Mapping[str, torch.Tensor], outputs: NamedOutputs
) -> Mapping[str, torch.Tensor]:
    """Collect what a loss may name: the batch's extras, and the model's other outputs.

    Only a loss that needs no target gets `inputs`. Many others use that name for the output.
    """
    named = {**outputs.others, **extras}
    return named if needs_target(loss) else {**named, "inputs": inputs}


def run_model(task: Task, model: nn.Module, inputs: Any, target: Any = None) -> NamedOutputs:
    """Run a model through its task. It gets the `target` if that is given."""
    return as_named_outputs(_task_forward(task, model, target, {})(model, inputs))


def _task_forward(
    task: Task, model: nn.Module, target: Any, extras: Mapping[str, torch.Tensor]
) -> Callable[[nn.Module, Any], Any]:
    if isinstance(model, OnnxModel):
        return task.forward_exported
    if target is None or not passes_targets(type(task)):
        return task.forward
    forward: Callable[..., Any] = task.forward_with_target
    if any(parameter.name == "extras" for parameter in named_parameters(forward)):
        return partial(forward, target=target, extras=extras)
    return partial(forward, target=target)


@dataclass(frozen=True)
class ForwardOptions:
    """Options for one forward pass. DataParallel passes the object to each GPU unsplit.

    Args:
        predict: Whether to compute the task's prediction.
        detach_prediction: Whether to compute it without gradients.
        weights: Tensors to use in place of the parameters of the same names.
        feature_hooks: The hooks on the layers whose outputs are wanted.
        as_teacher: Whether the prediction is the task's `teacher_outputs`.
    """

    predict: bool = True
    detach_prediction: bool = True
    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    feature_hooks: FeatureHooks | None = None
    as_teacher: bool = False


class ModelAndLoss(nn.Module):
    """Runs the model and then the loss. Without a target that the loss needs, it only predicts.

    With `has_own_loss`, the losses are those among the model's outputs.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: nn.Module | None,
        task: Task,
        precision: Precision = "fp32",
        has_own_loss: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.loss = loss
        self.precision = precision
        self.has_own_loss = has_own_loss
        self._task = task
        self._requires_target = requires_target(model)

    def add_loss(self, slot: str, loss: Any) -> None:
        """Add a loss that runs when `forward` gets a target for it. It is not trained."""
        if isinstance(loss, nn.Module):
            loss.requires_grad_(False)
        setattr(self, slot, loss)  # As a submodule, DataParallel copies it to each GPU.

    def forward(
        self,
        inputs: Any,
        target: Any,
        extras: Mapping[str, torch.Tensor],
        rows: torch.Tensor,
        options: ForwardOptions | None = None,
        targets: Targets | None = None,
    ) -> tuple[dict[str, torch.Tensor], Any, list[torch.Tensor], dict[str, torch.Tensor]]:
        """Return the losses, each once per sample, the prediction, features and other outputs.

        DataParallel may split ten samples into 3, 3, 3 and 1. It splits `rows`, which has one entry
        per sample, in the same way, so the mean of the gathered losses weights each GPU correctly.
        """
        options, device_type = options or ForwardOptions(), rows.device.type
        weights = {name: w.to(attrgetter(name)(self.model)) for name, w in options.weights.items()}
        # Of several inputs, one may be what the model calls `labels`, as in a conditional model.
        lacks_target = self._requires_target and not isinstance(inputs, list | tuple)
        model_inputs, model_target = inputs, target if self.has_own_loss or lacks_target else None
        if self.precision == "half" and device_type == "cpu":
            # Most CPUs convolve fp16 some 60 times slower, so the weights are cast for each call.
            weights = to_float(dict(self.model.named_parameters()) | weights)
        elif self.precision == "half":
            model_inputs, model_target = to_half((model_inputs, model_target))
        forward = _task_forward(self._task, self.model, model_target, extras)

        dtype = _AUTOCAST.get(self.precision)  # entered here: DataParallel's threads would lose it
        with torch.autocast(device_type, dtype) if dtype else nullcontext():
            if weights:
                named = {f"model.{name}": weight for name, weight in weights.items()}
                output = functional_call(_TaskCall(self.model, forward), named, (model_inputs,))
            else:
                output = forward(self.model, model_inputs)
        # The loss needs fp32: an error of 300, squared, overflows fp16.
        outputs = as_named_outputs(to_float(output))
        output = outputs.main
        features = options.feature_hooks.take() if options.feature_hooks else []

        losses = own_losses(outputs) if self.has_own_loss else {}
        if self.loss is not None and (target is not None or not needs_target(self.loss)):
            if "loss" in outputs.others and self.training:
                warn("the model returns a loss of its own; --loss none would train on that")
            extras = extras_for(self.loss, inputs, extras, outputs)
            losses = self._task.compute_loss(self.loss, output, target, extras)
        for slot, (its_target, its_extras) in (targets or {}).items():
            named = {**outputs.others, **its_extras}
            terms = self._task.compute_loss(getattr(self, slot), output, its_target, named)
            losses |= {f"{slot}/{label}": term for label, term in terms.items()}
        prediction = None
        if options.as_teacher:
            prediction = self._task.teacher_outputs(output, outputs.others)
        elif options.predict and options.detach_prediction:
            with torch.no_grad():
                prediction = map_tensors(torch.Tensor.detach, self._task.prediction(output))
        elif options.predict:
            prediction = self._task.prediction(output)
        if getattr(self, "_is_replica", False):
            prediction = gatherable(prediction)
        repeated = {label: loss.mean().expand(len(rows)) for label, loss in losses.items()}
        others = {
            name: value.detach()
            for name, value in outputs.others.items()
            if torch.is_tensor(value) and value.shape[:1] == rows.shape
        }
        return repeated, prediction, features, others


class _TaskCall(nn.Module):
    """`Task.forward` as a module, which `functional_call` needs."""

    def __init__(self, model: nn.Module, forward: Callable[[nn.Module, Any], Any]) -> None:
        super().__init__()
        self.model, self._forward = model, forward

    def forward(self, inputs: Any) -> Any:
        return self._forward(self.model, inputs)
