"""One training step: what a strategy asks for, over accumulated batches and processes."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from runner.engine.parts import Parts
from runner.errors import UserError
from runner.samples import Batch, map_tensors
from runner.strategy import Losses, Strategy

Timer = Callable[[str], AbstractContextManager[Any]]
_Outcome = tuple[dict[str, Any], list[Any]]


def take_step(
    parts: Parts, batches: list[Batch], number: int, timer: Timer = nullcontext
) -> _Outcome:
    """Returns the batches' mean losses, and their predictions."""
    step = _Step(parts, batches, number, timer)
    (parts.strategy or Strategy()).take_step(step)
    if not step.outcomes:
        raise UserError(f"--strategy {parts.config['strategy']}: it never called step.update")
    return step.outcomes[0]  # any later one is from weights that have moved already


class _Step:
    def __init__(self, parts: Parts, batches: list[Batch], number: int, timer: Timer) -> None:
        self.number, self.model = number, parts.network.module.model
        self.outcomes: list[_Outcome] = []
        self._parts, self._batches, self._timer = parts, batches, timer
        self._predictions: list[Any] = []

    def forward(self, batch: Batch) -> tuple[dict[str, torch.Tensor], Any]:
        losses, prediction = self._parts.network(batch, attached=bool(self._parts.strategy))
        if not (losses or self._parts.strategy):  # a strategy may have losses of its own
            parts = self._parts
            sample = parts.task.describe_sample(parts.feeds["training"].dataset, batch.indices[0])
            raise UserError(
                f"--loss {parts.config['loss']} needs ground truth, and training sample {sample} "
                "has none"
            )
        self._predictions.append(map_tensors(torch.Tensor.detach, prediction))
        return losses, prediction

    def update(self, losses_of: Callable[[Batch], Losses]) -> None:
        parts = self._parts
        assert parts.updater
        if parts.updater.update(lambda: self._run_backward(losses_of)):
            for callback in parts.callbacks.values():
                if hasattr(callback, "weights_updated"):
                    callback.weights_updated(parts.network.weights())

    def _run_backward(self, losses_of: Callable[[Batch], Losses]) -> torch.Tensor:
        parts, batches = self._parts, self._batches
        assert parts.updater
        batching, own_samples = parts.feeds["training"].batching, sum(map(len, batches))
        means: dict[str, Any] = {}
        predictions = []
        for batch in batches:
            self._predictions.clear()
            with parts.network.accumulating(more_follow=batch is not batches[-1]):
                with self._timer("forward"):
                    losses = losses_of(batch)
                if not (self._predictions and isinstance(losses, Mapping) and losses):
                    raise UserError(
                        f"--strategy {parts.config['strategy']}: the function that step.update "
                        "gets must call step.forward, and return a dict of losses by label"
                    )
                # Its share of the step, times the number of processes that are then averaged.
                share = len(batch) * batching.world.size / batching.per_step
                with self._timer("backward"):
                    parts.updater.backward(next(iter(losses.values())) * share)
            for label, loss in losses.items():
                value = torch.as_tensor(loss).detach()
                means[label] = means.get(label, 0) + value * (len(batch) / own_samples)
            predictions.append(self._predictions[0])
        self.outcomes.append((means, predictions))
        objective: torch.Tensor = next(iter(means.values()))
        return objective
