"""Checks of a loss, on a model's output."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from runner.checks import base
from runner.checks.base import EPSILON_ADVICE, Check, Skipped, floats_in, is_finite, stack
from runner.errors import UserError
from runner.hooks import needs_target
from runner.model.model_and_loss import extras_for, run_model
from runner.outputs import NamedOutputs
from runner.samples import Batch
from runner.task import Task


class LossChecks:
    """Yields the checks of a loss. `build` returns a new loss and a new model."""

    def __init__(self, build: Callable[[], Any], task: Task, samples: base.SamplesBySize):
        self._build, self._task, self._samples = build, task, samples
        self._first = next(iter(samples.values()))[0]

    def __iter__(self) -> Iterator[Check]:
        yield Check("builds", self._builds, is_fatal=True)
        advice = "Its forward gets the model's output and the target, and returns a batch mean."
        yield Check("value", self._value, advice, is_fatal=True)
        yield Check("odd sizes", self._odd_sizes, "It must take every size that the model does.")
        yield Check("gradients", self._gradients)
        yield Check("batch independence", self._is_a_mean)
        yield Check("perfect prediction", self._perfect_prediction)

    def _builds(self) -> None:
        self._loss, self._model = self._build()
        base.randomize_zeros(self._model)

    def _value(self) -> str:
        if self._first.target is None and needs_target(self._loss):
            raise UserError("the data has no ground truth to try it on")
        for training in (False, True):
            losses = self._losses(stack(self._first, self._first), training)
            if not is_finite(losses):
                raise UserError(f"it is not finite; {EPSILON_ADVICE}")
        return ", ".join(f"{label} {loss.detach():.4g}" for label, loss in losses.items())

    def _odd_sizes(self) -> str:
        sizes = base.other_sizes(self._samples)
        for size in sizes:
            if not is_finite(self._losses(stack(*self._samples[size]), training=True)):
                raise UserError(f"at {size} it is not finite; {EPSILON_ADVICE}")
        return ", ".join(sizes)

    def _gradients(self) -> None:
        if not any(parameter.requires_grad for parameter in self._model.parameters()):
            raise Skipped("the model has no parameters to train")
        gradients = self._backward(stack(self._first, self._first), training=True)
        if not is_finite(gradients):
            raise UserError(f"they are not finite; {EPSILON_ADVICE}")
        if not any(gradient.any() for gradient in gradients):
            raise UserError(
                "none reaches the model. The first value is the one that is minimised: compute it "
                "with no detach(), item() or numpy() on the way"
            )

    def _is_a_mean(self) -> None:
        one, two = (self._losses(stack(*[self._first] * n), training=False) for n in (1, 2))
        label = next(iter(one))
        if not base.are_close(one[label], two[label]):
            raise UserError(
                f"it is {one[label].detach():.4g} for one sample, and {two[label].detach():.4g} "
                "for two copies of it. Return a mean over the batch, not a sum: accumulation and "
                "several devices rely on that. Do not loop over the output, which is one batch"
            )

    def _perfect_prediction(self) -> None:
        """Check that gradients are finite at zero error, where a square root's is not."""
        batch = stack(self._first, self._first)
        prediction = self._task.raw_prediction(self._forward(batch, training=False).main)
        if [t.shape for t in floats_in(prediction)] != [t.shape for t in floats_in(batch.target)]:
            raise Skipped("a prediction cannot stand in for the target")
        if not torch.is_tensor(prediction):
            raise Skipped("the prediction is not one tensor")
        if not is_finite(self._backward(replace(batch, target=prediction.detach()), False)):
            raise UserError(f"the gradients are not finite if the error is zero; {EPSILON_ADVICE}")

    def _forward(self, batch: Batch, training: bool) -> NamedOutputs:
        torch.manual_seed(0)
        return run_model(self._task, self._model.train(training), batch.inputs)

    def _losses(self, batch: Batch, training: bool) -> dict[str, torch.Tensor]:
        if isinstance(self._loss, nn.Module):
            self._loss.train(training)
        outputs = self._forward(batch, training)
        extras = extras_for(self._loss, batch.inputs, batch.extras, outputs)
        losses = self._task.compute_loss(self._loss, outputs.main, batch.target, extras)
        return {label: loss.mean() for label, loss in losses.items()}

    def _backward(self, batch: Batch, training: bool) -> list[torch.Tensor]:
        self._model.zero_grad()
        loss = next(iter(self._losses(batch, training).values()))
        if loss.requires_grad:
            loss.backward()
        return [p.grad.to_dense() for p in self._model.parameters() if p.grad is not None]
