"""One training step: what a strategy asks for, over accumulated batches and processes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from runner.engine.context import Parts
from runner.errors import UserError, reporting_out_of_memory
from runner.samples import Batch, map_tensors
from runner.strategy import Losses, Outputs, Strategy

Timer = Callable[[str], AbstractContextManager[Any]]
_MAIN = "optimizer"


def take_step(
    parts: Parts, batches: list[Batch], number: int, share: float = 0, timer: Timer = nullcontext
) -> tuple[dict[str, Any], list[Any]]:
    """Returns the batches' mean losses, and their predictions."""
    step = _Step(parts, batches, number, share, timer)
    (parts.strategy or Strategy()).take_step(step)
    if not step.losses:
        raise UserError(f"--strategy {parts.config['strategy']}: it never called step.update")
    others = {label: v for label, v in step.other_values.items() if label not in step.losses}
    return step.losses | others, step.predictions


class _Step:
    """Of each value the first is kept: any later one is from weights that have moved already."""

    def __init__(
        self, parts: Parts, batches: list[Batch], number: int, share: float, timer: Timer
    ) -> None:
        self.number, self.share, self.model = number, share, parts.network.module.model
        self.losses: dict[str, Any] = {}
        self.other_values: dict[str, Any] = {}
        self.predictions: list[Any] = []
        self._parts, self._batches, self._timer = parts, batches, timer
        self._of_this_batch: list[Any] = []

    def forward(self, batch: Batch) -> tuple[dict[str, torch.Tensor], Any]:
        parts = self._parts
        if parts.strategy:  # which may have losses of its own
            return self.run(batch)[:2]
        losses, prediction = parts.network(batch)
        if not losses:
            sample = parts.task.describe_sample(parts.feeds["training"].dataset, batch.indices[0])
            raise UserError(
                f"--loss {parts.config['loss']} needs ground truth, and training sample {sample} "
                "has none"
            )
        self._of_this_batch.append(prediction)
        return losses, prediction

    def run(
        self,
        batch: Batch,
        model: str = "model",
        layers: Sequence[str] = (),
        weights: Mapping[str, torch.Tensor] | None = None,
    ) -> Outputs:
        outputs = self._parts.companions.run(batch, model, layers, weights)
        if model == "model":
            self._of_this_batch.append(map_tensors(torch.Tensor.detach, outputs.prediction))
        return outputs

    def update(self, losses_of: Callable[[Batch], Losses], *optimizers: str) -> None:
        parts, slots = self._parts, optimizers or (_MAIN,)
        assert parts.updater

        def run_backward() -> torch.Tensor:
            if self.losses or self.other_values:  # weights may have moved: too late for a save
                return self._run_backward(losses_of, slots)
            with reporting_out_of_memory("lower --batch_size (--accumulate makes up for it)"):
                return self._run_backward(losses_of, slots)

        with parts.companions.training_only(slots):
            moved = parts.updater.update(run_backward, slots)
        for callback in parts.callbacks.values() if moved and _MAIN in slots else ():
            if hasattr(callback, "weights_updated"):
                callback.weights_updated(parts.network.weights())

    def measure(self, values_of: Callable[[Batch], Mapping[str, Any]]) -> None:
        with torch.no_grad():
            self._keep(self._means([values_of(batch) for batch in self._batches]))

    def weights(self) -> dict[str, torch.Tensor]:
        return self._parts.network.weights()

    def _run_backward(
        self, losses_of: Callable[[Batch], Losses], slots: Sequence[str]
    ) -> torch.Tensor:
        parts, batches = self._parts, self._batches
        assert parts.updater
        batching = parts.feeds["training"].batching
        rows, predictions = [], []
        for batch in batches:
            self._of_this_batch.clear()
            with parts.network.accumulating(more_follow=batch is not batches[-1]):
                with self._timer("forward"):
                    losses = losses_of(batch)
                has_run = self._of_this_batch or _MAIN not in slots
                if not (has_run and isinstance(losses, Mapping) and losses):
                    raise UserError(
                        f"--strategy {parts.config['strategy']}: the function that step.update "
                        "gets must call step.forward, and return a dict of losses by label"
                    )
                objective = next(iter(losses.values()))
                if not getattr(objective, "requires_grad", False):
                    raise UserError(
                        f"the loss {next(iter(losses))} depends on no weight that is trained"
                        + "; is too much under --freeze?" * bool(parts.config.options.freeze)
                    )
                # Its share of the step, times the number of processes that are then averaged.
                share = len(batch) * batching.world.size / batching.per_step
                with self._timer("backward"):
                    parts.updater.backward(objective * share)
            rows.append(map_tensors(torch.Tensor.detach, losses))
            predictions += self._of_this_batch[:1]
        means = self._means(rows)
        if _MAIN not in slots:
            self._keep(means)
        elif not self.losses:
            self.losses, self.predictions = means, predictions
        whole: torch.Tensor = next(iter(means.values()))
        return whole

    def _keep(self, values: dict[str, Any]) -> None:
        self.other_values |= {k: v for k, v in values.items() if k not in self.other_values}

    def _means(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        means: dict[str, Any] = {}
        samples, device = sum(map(len, self._batches)), self._parts.devices.main
        for row, batch in zip(rows, self._batches, strict=True):
            for label, value in row.items():
                share = torch.as_tensor(value, device=device) * (len(batch) / samples)
                means[label] = means.get(label, 0) + share
        return means
