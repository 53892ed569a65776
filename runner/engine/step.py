"""One training step: forward, backward, gradient clipping and the optimizer's step."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.utils import clip_grad_norm_, get_total_norm

from runner.callbacks.logger import log_statistic
from runner.engine.context import TrainingContext
from runner.errors import UserError, reporting_out_of_memory
from runner.optim.optimizer import ScheduledOptimizer
from runner.optim.scheduler import MAIN_OPTIMIZER
from runner.samples import Batch, map_tensors
from runner.strategy import Losses, Outputs, Targets

LossFunction = Callable[[Batch], Losses]
Timer = Callable[[str], AbstractContextManager[Any]]


class TrainingStep:
    """One training step over its accumulated batches.

    Strategies get it as a `runner.Step`; `runner/strategy.py` documents those methods. After
    `execute`, `logged` has the mean losses and learning rates, and `predictions` one entry for each
    batch. If a strategy updates twice, the losses of its first update are logged.
    """

    def __init__(
        self,
        context: TrainingContext,
        batches: list[Batch],
        number: int,
        fraction: float = 0,
        timer: Timer = nullcontext,
    ) -> None:
        self.number = number
        self.fraction = self.share = fraction  # the stage's progress; `share` is the old name
        self.model = context.model.model
        self.predictions: list[Any] = []
        self._context, self.batches, self._timer = context, batches, timer
        self._rates = context.optimizers.learning_rates()  # before the schedulers move them
        self._losses: dict[str, Any] = {}
        self._other_values: dict[str, Any] = {}
        self._batch_predictions: list[Any] = []

    def execute(self) -> None:
        """Take the step: the supervised update, or whatever the strategy does."""
        self._context.model.all_have_batches = self._context.train_loader.all_have_batches
        if not self.batches:  # This process's stream has ended. The scaler must start all the same.
            self._context.optimizers.scaler.scale(
                torch.zeros((), device=self._context.devices.main)
            )
        if self._context.strategy is None:
            self.update(self._supervised_losses)
        else:
            self._context.strategy.take_step(self)
        if self.batches and not self._losses:
            raise self._strategy_error("it never called step.update")

    def update(self, losses_of: LossFunction, *optimizers: str) -> None:
        """Do forward and backward for each batch, then clip the gradients and step the optimizers.

        Of the named losses, the first is minimised. `optimizers` are flag names like "d_optimizer".
        """
        context, slots = self._context, optimizers or (MAIN_OPTIMIZER,)
        model, scaler, chosen = context.model, context.optimizers.scaler, self._optimizers(slots)
        self._batch_predictions.clear()  # a forward pass outside `update` does not count
        if chosen[0].needs_closure:
            return self._update_with_closure(losses_of, chosen[0])

        for each in chosen:
            each.optimizer.zero_grad()
        results = []
        with context.auxiliary.training_only(slots), self._reporting_out_of_memory():
            for batch in self.batches:
                with model.no_sync(unless=batch is self.batches[-1]):
                    with self._timer("forward"):
                        losses = losses_of(batch)
                    results.append(self._check(losses, slots))
                    with self._timer("backward"):
                        scaler.scale(_first(losses) * self._weight_of(batch)).backward()
                        if model.fp32_copy:
                            model.fp32_copy.take_gradients()
        self._record(results, slots)

        for slot, each in zip(slots, chosen, strict=True):
            model.all_reduce_gradients(each.parameters.values())
            scaler.unscale_(each.optimizer)
            self._log_and_clip_gradients(slot)
            scaler.step(each.optimizer)
        if model.fp32_copy and MAIN_OPTIMIZER in slots:
            model.fp32_copy.update_model()
        if context.optimizers.update_scale():  # False if the gradients overflowed
            self._after_update(slots)

    def _update_with_closure(self, losses_of: LossFunction, main: ScheduledOptimizer) -> None:
        """Update with LBFGS, which evaluates the loss several times. It has no fp16 and no DDP."""

        def closure() -> Any:
            main.optimizer.zero_grad()
            results = []
            with self._reporting_out_of_memory():
                for batch in self.batches:
                    with self._timer("forward"):
                        losses = losses_of(batch)
                    results.append(self._check(losses, [MAIN_OPTIMIZER]))
                    with self._timer("backward"):
                        (_first(losses) * self._weight_of(batch)).backward()
            self._log_and_clip_gradients(MAIN_OPTIMIZER)
            return _first(self._record(results, [MAIN_OPTIMIZER]))

        main.optimizer.step(closure)
        self._after_update([MAIN_OPTIMIZER])

    def _log_and_clip_gradients(self, slot: str) -> None:
        parameters = self._context.optimizers.by_slot[slot].parameters.values()
        if max_norm := self._context.config.options.gradient_clip:
            norm = clip_grad_norm_(parameters, max_norm)
        else:
            gradients = [each.grad for each in parameters if each.grad is not None]
            norm = get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])
        # It is "grad_norm" for --optimizer, and "d_grad_norm" for --d_optimizer.
        log_statistic(f"{slot.removesuffix(MAIN_OPTIMIZER)}grad_norm", norm)

    def _after_update(self, slots: Sequence[str]) -> None:
        for each in self._optimizers(slots):
            each.scheduler.step()
        for callback in self._context.callbacks.values():
            if MAIN_OPTIMIZER in slots and hasattr(callback, "weights_updated"):
                callback.weights_updated(self.weights())

    def _supervised_losses(self, batch: Batch) -> Losses:
        context = self._context
        losses, prediction, _ = context.model.run(batch)
        if not losses:
            sample = context.task.describe_sample(context.train_loader.dataset, batch.indices[0])
            loss = f"--loss {context.config['loss']}" if context.config["loss"] else "the model"
            raise UserError(f"{loss} needs ground truth, and training sample {sample} has none")
        self._batch_predictions.append(prediction)
        return losses

    # The rest of `runner.Step`, for strategies.

    def forward(self, batch: Batch) -> tuple[dict[str, torch.Tensor], Any]:
        return self.run(batch)[:2]

    def run(
        self,
        batch: Batch,
        model: str = "model",
        layers: Sequence[str] = (),
        weights: Mapping[str, torch.Tensor] | None = None,
        targets: Targets | None = None,
    ) -> Outputs:
        outputs = self._context.auxiliary.run(batch, model, layers, weights, targets)
        if model == "model":
            self._batch_predictions.append(map_tensors(torch.Tensor.detach, outputs.prediction))
        return outputs

    def measure(self, values_of: Callable[[Batch], Mapping[str, Any]]) -> None:
        with torch.no_grad():
            self._add_values(self._means([values_of(batch) for batch in self.batches]))

    def weights(self) -> dict[str, torch.Tensor]:
        return self._context.model.weights()

    # Checks, and the values to log.

    @property
    def logged(self) -> dict[str, Any]:
        others = {label: v for label, v in self._other_values.items() if label not in self._losses}
        return self._losses | others | self._rates

    def _optimizers(self, slots: Sequence[str]) -> list[ScheduledOptimizer]:
        for slot in slots:
            if slot not in self._context.optimizers.by_slot:
                raise self._strategy_error(f"it steps {slot}, which has nothing to train")
        return [self._context.optimizers.by_slot[slot] for slot in slots]

    def _weight_of(self, batch: Batch) -> float:
        """Return the batch's fraction of the step, times the world size that DDP divides by."""
        return len(batch) * self._context.devices.world.size / self._context.train_loader.step_size

    def _reporting_out_of_memory(self) -> AbstractContextManager[None]:
        """Report a failed allocation as `OutOfMemory`, but only before the step's first update."""
        if self._losses or self._other_values:  # the trainer must not save a half-done step
            return nullcontext()
        return reporting_out_of_memory("lower --batch_size (--accumulate makes up for it)")

    def _check(self, losses: Losses, slots: Sequence[str]) -> tuple[Losses, list[Any]]:
        """Check a batch's losses. Return them detached, with the batch's prediction."""
        predictions, self._batch_predictions = self._batch_predictions[:1], []
        if not (
            isinstance(losses, Mapping) and losses and (predictions or MAIN_OPTIMIZER not in slots)
        ):
            raise self._strategy_error(
                "the function that step.update gets must call step.forward, and return a dict of "
                "losses by label"
            )
        if not getattr(_first(losses), "requires_grad", False):
            advice = "; is too much under --freeze?" if self._context.config.options.freeze else ""
            label = next(iter(losses))
            raise UserError(f"the loss {label} depends on no weight that is trained{advice}")
        return map_tensors(torch.Tensor.detach, losses), predictions

    def _record(self, results: list[tuple[Losses, list[Any]]], slots: Sequence[str]) -> Losses:
        """Average an update's losses over the batches, and keep them for the log."""
        means = self._means([losses for losses, _ in results])
        if MAIN_OPTIMIZER not in slots:
            self._add_values(means)
        elif not self._losses:
            self._losses = means
            self.predictions = [each for _, predictions in results for each in predictions]
        return means

    def _add_values(self, values: Mapping[str, Any]) -> None:
        for label, value in values.items():
            self._other_values.setdefault(label, value)

    def _means(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        means: dict[str, Any] = {}
        samples, device = sum(map(len, self.batches)), self._context.devices.main
        for row, batch in zip(rows, self.batches, strict=True):
            for label, value in row.items():
                weighted = torch.as_tensor(value, device=device) * (len(batch) / samples)
                means[label] = means.get(label, 0) + weighted
        return means

    def _strategy_error(self, text: str) -> UserError:
        return UserError(f"--strategy {self._context.config['strategy']}: {text}")


def _first(losses: Losses) -> torch.Tensor:
    return next(iter(losses.values()))
