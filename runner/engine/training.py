"""The training loop."""

import shlex
import time
from collections.abc import Iterator
from typing import Any

import torch

from runner.callbacks.base import Callbacks, Pass, Record
from runner.engine.assembly import Parts
from runner.engine.scoring import Scorer, timed
from runner.engine.signals import StopRequest
from runner.engine.state import Progress, save_state
from runner.engine.window import Window
from runner.errors import RunStopped
from runner.samples import Batch


class Trainer:
    def __init__(
        self,
        parts: Parts,
        progress: Progress,
        scorer: Scorer,
        callbacks: Callbacks,
        stop: StopRequest,
    ) -> None:
        assert parts.updater
        self._parts = parts
        self._options = parts.config.options
        self._feed = parts.feeds["training"]
        self._updater = parts.updater
        self._progress = progress
        self._scorer = scorer
        self._callbacks = callbacks
        self._stop = stop

    def train(self) -> None:
        progress, options = self._progress, self._options
        if progress.owes_validation:
            self._validate_and_save()
        while progress.epoch < options.total_epochs:
            self._train_epoch(progress.epoch + 1)
            progress.epoch += 1
            progress.position = 0
            is_last = progress.epoch == options.total_epochs
            progress.owes_validation = is_last or progress.epoch % options.validation_frequency == 0
            self._validate_and_save()

    def _train_epoch(self, epoch: int) -> None:
        progress, feed = self._progress, self._feed
        self._parts.network.module.train()
        done = feed.count_batches(progress.position)
        current = Pass("training", epoch, progress.step, feed.samples, feed.batch_size, done)
        window = Window()
        start = time.perf_counter()
        with self._callbacks.during(current):
            for load_time, batches in timed(self._until_stopped(epoch)):
                rate = self._updater.rate
                losses, predictions = self._step(batches)
                progress.step += 1
                progress.position += sum(map(len, batches))
                window.add(losses | {"lr": rate, "load": load_time}, batches)
                self._callbacks.batch_finished(progress.step, batches, predictions)
                if progress.step % self._options.log_frequency == 0:
                    self._log(window, epoch)
            self._log(window, epoch)
        if self._stop.signal_number and progress.position < feed.samples:
            save_state(self._parts, self._progress)
            raise self._stopped()
        self._callbacks.epoch_finished(epoch, progress.step, time.perf_counter() - start)

    def _until_stopped(self, epoch: int) -> Iterator[list[Batch]]:
        for batches in self._feed.batches(epoch, skip=self._progress.position):
            yield batches
            if self._stop.signal_number:
                return

    def _step(self, batches: list[Batch]) -> tuple[dict[str, Any], list[Any]]:
        """One update, from every batch in the list by its share of the samples."""
        updater, total = self._updater, sum(map(len, batches))
        evaluations: list[tuple[dict[str, Any], list[Any]]] = []

        def run_backward() -> torch.Tensor:
            means: dict[str, Any] = {}
            predictions = []
            for batch in batches:
                losses, prediction = self._parts.network(batch)
                shares = {label: loss * (len(batch) / total) for label, loss in losses.items()}
                updater.backward(next(iter(shares.values())))
                means = {key: means.get(key, 0) + share.detach() for key, share in shares.items()}
                predictions.append(prediction)
            evaluations.append((means, predictions))
            objective: torch.Tensor = next(iter(means.values()))
            return objective

        updater.update(run_backward)
        return evaluations[0]  # LBFGS evaluates again after moving the weights

    def _log(self, window: Window, epoch: int) -> None:
        if not window:
            return
        step = self._progress.step
        series = window.series()  # the one place where training waits for the device
        if (row := window.first_non_finite(series)) is not None:
            samples = ", ".join(map(str, window.indices[row][:16]))
            raise RunStopped(
                f"the loss is not finite at step {step - len(window) + row + 1} (samples "
                f"{samples} of --training_dataset), so nothing more was saved; try a lower "
                "--optimizer_lr, or --gradient_clip"
            )
        self._callbacks.logged(Record("training", epoch, step, *window.summary(series)))
        window.clear()

    def _validate_and_save(self) -> None:
        try:
            if self._progress.owes_validation:
                self._scorer.validate(self._progress)
                self._progress.owes_validation = False
        except RunStopped:
            if not self._stop.signal_number:
                raise
        finally:  # a bad validation file must not cost the epoch
            save_state(self._parts, self._progress)
        finished = self._progress.epoch >= self._options.total_epochs
        if self._stop.signal_number and (self._progress.owes_validation or not finished):
            raise self._stopped()

    def _stopped(self) -> RunStopped:
        assert self._stop.signal_number
        command = shlex.join(["runner", "--resume", str(self._parts.folder.root)])
        return RunStopped(
            f"stopped and saved at step {self._progress.step}; to go on: {command}",
            exit_status=128 + self._stop.signal_number,
        )
