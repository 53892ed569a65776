"""Trials of a loss, on a model's output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from runner.checks.base import (
    Check,
    Skipped,
    are_close,
    floats_in,
    is_finite,
    other_sizes,
    stacked,
)
from runner.checks.model import awaken
from runner.errors import UserError
from runner.model.model_and_loss import extras_for, needs_target
from runner.samples import Batch, Sample
from runner.task import Task

_AT_ZERO = "add a small constant under any root, logarithm or divisor"


class LossChecks:
    def __init__(
        self,
        build: Callable[[], Any],
        build_model: Callable[[], nn.Module],
        task: Task,
        samples: Mapping[str, Sequence[Sample]],
    ) -> None:
        self._build, self._build_model, self._task, self._sizes = build, build_model, task, samples
        self._first = next(iter(samples.values()))[0]
        self._model, self._loss = nn.Module(), nn.Module()

    def all(self) -> list[Check]:
        how = "Its forward gets the model's output and the target, and returns a batch mean."
        return [
            Check("builds", self._builds, is_basic=True),
            Check("value", self._value, how, is_basic=True),
            Check("odd sizes", self._odd_sizes, "It must take every size that the model does."),
            Check("gradients", self._gradients),
            Check("batch independence", self._is_a_mean),
            Check("perfect prediction", self._perfect),
        ]

    def _builds(self) -> None:
        self._loss, self._model = self._build(), awaken(self._build_model())

    def _value(self) -> str:
        if self._first.target is None and needs_target(self._loss):
            raise UserError("the data has no ground truth to try it on")
        for training in (False, True):
            losses = self._losses(stacked(self._first, self._first), training)
            if not is_finite(losses):
                raise UserError(f"it is not finite; {_AT_ZERO}")
        return ", ".join(f"{label} {loss.detach():.4g}" for label, loss in losses.items())

    def _odd_sizes(self) -> str:
        sizes = other_sizes(self._sizes)
        for size in sizes:
            if not is_finite(self._losses(stacked(*self._sizes[size]), training=True)):
                raise UserError(f"at {size} it is not finite; {_AT_ZERO}")
        return ", ".join(sizes)

    def _gradients(self) -> None:
        if not any(parameter.requires_grad for parameter in self._model.parameters()):
            raise Skipped("the model has no parameters to train")
        gradients = self._backward(stacked(self._first, self._first))
        if not is_finite(gradients):
            raise UserError(f"they are not finite; {_AT_ZERO}")
        if not any(gradient.any() for gradient in gradients):
            raise UserError(
                "none reaches the model. The first value is the one that is minimised: compute it "
                "with no detach(), item() or numpy() on the way"
            )

    def _is_a_mean(self) -> None:
        one, two = (self._losses(stacked(*[self._first] * n), training=False) for n in (1, 2))
        label = next(iter(one))
        if not are_close(one[label], two[label]):
            raise UserError(
                f"it is {one[label].detach():.4g} for one sample, and {two[label].detach():.4g} "
                "for two copies of it. Return a mean over the batch, not a sum: accumulation and "
                "several devices rely on that. Do not loop over the output, which is one batch"
            )

    def _perfect(self) -> None:
        """The root in an end-point error has no gradient where the error is zero."""
        batch = stacked(self._first, self._first)
        prediction = self._task.raw_prediction(self._output(batch, training=False))
        if [t.shape for t in floats_in(prediction)] != [t.shape for t in floats_in(batch.target)]:
            raise Skipped("a prediction cannot stand for the target")
        if not torch.is_tensor(prediction):
            raise Skipped("the prediction is not one tensor")
        if not is_finite(self._backward(replace(batch, target=prediction.detach()), False)):
            raise UserError(f"the gradients are not finite where the error is zero; {_AT_ZERO}")

    def _output(self, batch: Batch, training: bool) -> Any:
        torch.manual_seed(0)
        return self._task.forward(self._model.train(training), batch.inputs)

    def _losses(self, batch: Batch, training: bool) -> dict[str, torch.Tensor]:
        if isinstance(self._loss, nn.Module):
            self._loss.train(training)
        output = self._output(batch, training)
        extras = extras_for(self._loss, batch.inputs, batch.extras)
        losses = self._task.compute_loss(self._loss, output, batch.target, extras)
        return {label: loss.mean() for label, loss in losses.items()}

    def _backward(self, batch: Batch, training: bool = True) -> list[torch.Tensor]:
        self._model.zero_grad()
        objective = next(iter(self._losses(batch, training).values()))
        if objective.requires_grad:
            objective.backward()
        return [p.grad.to_dense() for p in self._model.parameters() if p.grad is not None]
