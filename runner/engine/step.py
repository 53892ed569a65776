"""One training step: what a strategy asks for, over accumulated batches and processes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from runner.engine.context import Context
from runner.errors import UserError, reporting_out_of_memory
from runner.samples import Batch, map_tensors
from runner.strategy import Losses, Outputs, Strategy

Timer = Callable[[str], AbstractContextManager[Any]]
_MAIN = "optimizer"


def take_step(
    context: Context,
    batches: list[Batch],
    number: int,
    share: float = 0,
    timer: Timer = nullcontext,
) -> tuple[dict[str, Any], list[Any]]:
    """Returns the batches' mean losses, and their predictions."""
    step = _Step(context, batches, number, share, timer)
    (context.strategy or Strategy()).take_step(step)
    if not step.losses:
        raise UserError(f"--strategy {context.config['strategy']}: it never called step.update")
    others = {label: v for label, v in step.other_values.items() if label not in step.losses}
    return step.losses | others, step.predictions


class _Step:
    """Of each value the first is kept: any later one is from weights that have moved already."""

    def __init__(
        self, context: Context, batches: list[Batch], number: int, share: float, timer: Timer
    ) -> None:
        self.number, self.share, self.model = number, share, context.parallel_model.module.model
        self.fraction = share
        self.losses: dict[str, Any] = {}
        self.other_values: dict[str, Any] = {}
        self.predictions: list[Any] = []
        self._context, self._batches, self._timer = context, batches, timer
        self._of_this_batch: list[Any] = []

    def forward(self, batch: Batch) -> tuple[dict[str, torch.Tensor], Any]:
        context = self._context
        if context.strategy:  # which may have losses of its own
            return self.run(batch)[:2]
        losses, prediction = context.parallel_model(batch)
        if not losses:
            sample = context.task.describe_sample(
                context.loaders["training"].dataset, batch.indices[0]
            )
            raise UserError(
                f"--loss {context.config['loss']} needs ground truth, and training sample {sample} "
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
        outputs = self._context.auxiliary.run(batch, model, layers, weights)
        if model == "model":
            self._of_this_batch.append(map_tensors(torch.Tensor.detach, outputs.prediction))
        return outputs

    def update(self, losses_of: Callable[[Batch], Losses], *optimizers: str) -> None:
        context, slots = self._context, optimizers or (_MAIN,)
        assert context.updater

        def run_backward() -> torch.Tensor:
            if self.losses or self.other_values:  # weights may have moved: too late for a save
                return self._run_backward(losses_of, slots)
            with reporting_out_of_memory("lower --batch_size (--accumulate makes up for it)"):
                return self._run_backward(losses_of, slots)

        with context.auxiliary.training_only(slots):
            moved = context.updater.update(run_backward, slots)
        for callback in context.callbacks.values() if moved and _MAIN in slots else ():
            if hasattr(callback, "weights_updated"):
                callback.weights_updated(context.parallel_model.weights())

    def measure(self, values_of: Callable[[Batch], Mapping[str, Any]]) -> None:
        with torch.no_grad():
            self._keep(self._means([values_of(batch) for batch in self._batches]))

    def weights(self) -> dict[str, torch.Tensor]:
        return self._context.parallel_model.weights()

    def _run_backward(
        self, losses_of: Callable[[Batch], Losses], slots: Sequence[str]
    ) -> torch.Tensor:
        context, batches = self._context, self._batches
        assert context.updater
        sampler = context.loaders["training"].sampler
        rows, predictions = [], []
        for batch in batches:
            self._of_this_batch.clear()
            with context.parallel_model.accumulating(more_follow=batch is not batches[-1]):
                with self._timer("forward"):
                    losses = losses_of(batch)
                has_run = self._of_this_batch or _MAIN not in slots
                if not (has_run and isinstance(losses, Mapping) and losses):
                    raise UserError(
                        f"--strategy {context.config['strategy']}: the function that step.update "
                        "gets must call step.forward, and return a dict of losses by label"
                    )
                objective = next(iter(losses.values()))
                if not getattr(objective, "requires_grad", False):
                    raise UserError(
                        f"the loss {next(iter(losses))} depends on no weight that is trained"
                        + "; is too much under --freeze?" * bool(context.config.options.freeze)
                    )
                # Its share of the step, times the number of processes that are then averaged.
                share = len(batch) * sampler.world.size / sampler.per_step
                with self._timer("backward"):
                    context.updater.backward(objective * share)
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
        samples, device = sum(map(len, self._batches)), self._context.devices.main
        for row, batch in zip(rows, self._batches, strict=True):
            for label, value in row.items():
                share = torch.as_tensor(value, device=device) * (len(batch) / samples)
                means[label] = means.get(label, 0) + share
        return means
