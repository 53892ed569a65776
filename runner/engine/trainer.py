"""The training loop, for one stage."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace

from runner.callbacks.base import Callback, Pass, Record, during
from runner.components.signature import optional_method
from runner.console import notice
from runner.data.concat import locate
from runner.engine.checkpointer import save_elsewhere, save_state
from runner.engine.context import Parts
from runner.engine.evaluator import Scorer
from runner.engine.meters import Window, merged, series_of, timed
from runner.engine.state import Progress, run_is_over, stage_is_over, stops_early
from runner.engine.step import take_step
from runner.errors import FolderLost, Interrupted, OutOfMemory, RunStopped, UserError
from runner.runtime.seeding import random_state
from runner.runtime.signals import StopRequest
from runner.samples import Batch


class Trainer:
    def __init__(
        self, parts: Parts, progress: Progress, callbacks: Callback, stop: StopRequest
    ) -> None:
        assert parts.updater
        self._parts, self._progress, self._callbacks, self._stop = parts, progress, callbacks, stop
        self._options = parts.config.options
        self._stages = parts.plan.stages
        self._feed = parts.feeds["training"]
        self._updater = parts.updater
        self._world = parts.devices.world

    def train(self) -> None:
        try:
            self._train_stage()
        except FolderLost as error:
            if self._options.no_checkpoints or not self._world.leads:
                raise
            self._progress.owes_validation |= stage_is_over(self._stages, self._progress)
            folder = save_elsewhere(self._parts, self._progress)
            raise FolderLost(
                f"{error}. Saved at step {self._progress.step}; to go on, use --resume {folder}"
            ) from None

    def _train_stage(self) -> None:
        progress = self._progress
        if progress.owes_validation or progress.owes_baseline:
            self._validate_and_save()
        while not stage_is_over(self._stages, progress):
            epoch = progress.epoch + 1
            self._train_epoch()
            is_due = progress.epoch == epoch and epoch % self._options.validation_frequency == 0
            progress.owes_validation = is_due or stage_is_over(self._stages, progress)
            self._validate_and_save()

    def _train_epoch(self) -> None:
        """To the end of the epoch, unless the stage ends or a signal comes first."""
        parts, progress, options = self._parts, self._progress, self._options
        epoch, batching = progress.epoch + 1, self._feed.batching
        steps, left = batching.steps(), batching.steps(progress.position)
        last_epoch = parts.plan.foresee(progress).latest_epoch
        current = Pass(
            "training", epoch, last_epoch, progress.step, batching.own_samples, steps, steps - left
        )
        schedule_start, stage_start = progress.schedule_start[1], progress.stage_start[1]
        schedule_steps = parts.plan.schedule_length(progress)[1]
        stage_steps = parts.plan.foresee(progress, progress.stage).step - stage_start
        tell_loss = optional_method(parts.network.module.loss, "training_progressed", 1)
        parts.network.train()
        parts.companions.set_training(True)
        window, start = Window(), time.perf_counter()
        with during(self._callbacks, current):
            for load_time, batches in timed(self._steps(epoch, window)):
                if self._agreed_signal():
                    break
                rates, number = self._updater.rates(), progress.step + 1
                if tell_loss:
                    tell_loss((progress.step - schedule_start) / schedule_steps)
                share = (number - stage_start) / stage_steps
                try:
                    losses, predictions = take_step(parts, batches, number, share)
                except OutOfMemory as error:
                    raise self._after_saving(error, window, epoch) from None
                progress.step += 1
                progress.position += batching.per_step
                progress.history[-1]["steps"] += 1
                window.add(losses | rates | {"load": load_time}, batches)
                self._callbacks.batch_finished(progress.step, batches, predictions)
                if stage_is_over(self._stages, progress):
                    break
                if progress.step % options.log_frequency == 0:
                    self._log(window, epoch)
                every = options.checkpoint_frequency
                if every and progress.step % every == 0 and batching.steps(progress.position):
                    self._log(window, epoch)  # which finds a loss that is not finite
                    save_state(parts, progress, self._gather_randomness(), self._callbacks)
            self._log(window, epoch)
        if not batching.steps(progress.position):
            progress.epoch, progress.position = epoch, 0
            self._updater.count_epoch()
            self._callbacks.epoch_finished(epoch, time.perf_counter() - start)

    def _steps(self, epoch: int, window: Window) -> Iterator[list[Batch]]:
        """The epoch's batches. A bad file or a killed worker costs no finished step."""
        progress = self._progress
        try:
            yield from self._feed.steps(epoch, progress.position, progress.feedback)
        except UserError as error:
            raise self._after_saving(error, window, epoch) from None

    def _after_saving(self, error: UserError, window: Window, epoch: int) -> UserError:
        """Save the finished steps, and return the error to raise.

        Several processes could not agree to save here.
        """
        progress = self._progress
        if self._world.size > 1 or not progress.position or self._options.no_checkpoints:
            return error
        self._log(window, epoch)
        save_state(self._parts, progress, self._gather_randomness(), self._callbacks)
        resume = self._parts.plan.resume_command
        return UserError(f"{error}. Saved at step {progress.step}; once mended: {resume}")

    def _log(self, window: Window, epoch: int) -> None:
        if not window:
            return
        own_rows, speed = window.take()
        first_step = self._progress.step - len(own_rows) + 1
        by_step = list(zip(*self._world.gather(own_rows), strict=True))
        for step, shares in enumerate(by_step, start=first_step):
            for values, indices in shares:
                if not math.isfinite(next(iter(values.values()))):
                    raise self._diverged(step, indices)
        rows = [merged(shares) for shares in by_step]
        means, indices = merged(rows)
        step = self._progress.step
        record = Record("training", epoch, step, len(indices), means, series_of(rows), speed)
        self._callbacks.logged(replace(record, rates=tuple(self._updater.rates())))

    def _validate_and_save(self) -> None:
        progress, failure = self._progress, None
        randomness = self._gather_randomness()
        try:
            if progress.owes_validation or progress.owes_baseline:
                self._validate()
        except Interrupted as interruption:
            self._stop.signal_number = interruption.exit_status - 128
        except UserError as error:
            failure = error
        except Exception:
            save_state(self._parts, progress, randomness, self._callbacks)
            raise
        # Also after a failure: a bad validation file must not cost the epoch.
        save_state(self._parts, progress, randomness, self._callbacks)
        signal_number = self._agreed_signal()  # no process ends before the checkpoint is whole
        if failure:
            raise failure
        if signal_number and (progress.owes_validation or not run_is_over(self._stages, progress)):
            outcome = (
                f"and saved at step {progress.step}; to go on: {self._parts.plan.resume_command}"
            )
            if self._options.no_checkpoints:
                outcome = f"at step {progress.step}; under --no_checkpoints nothing is saved"
            raise Interrupted(f"stopped {outcome}", 128 + signal_number)

    def _validate(self) -> None:
        progress = self._progress
        score = Scorer(self._parts, self._callbacks, self._stop).validate(progress)
        if score is not None and progress.owes_validation:
            self._updater.validated(score)
            signed = -score if self._parts.steers_upwards else score
            if signed < progress.to_beat:
                progress.to_beat, progress.stale, progress.stage_best = signed, 0, progress.step
            else:
                progress.stale += 1
            if stops_early(self._stages[progress.stage], progress):
                notice(f"Stopping early: no new best in {progress.stale} validations")
        progress.owes_validation = progress.owes_baseline = False

    def _agreed_signal(self) -> int:
        """A signal that reaches any process stops all of them, at the same step."""
        number = self._world.highest(self._stop.signal_number or 0)
        if number:
            self._stop.signal_number = number
        return number

    def _gather_randomness(self) -> list[dict[str, object]]:
        return self._world.gather(random_state(self._parts.devices))

    def _diverged(self, step: int, indices: list[int]) -> RunStopped:
        places = [locate(self._feed.dataset, index) for index in indices[:16]]
        names = [self._parts.task.describe_sample(*place) for place in places]
        return RunStopped(
            f"the loss is not finite at step {step}, on samples {', '.join(names)}"
            f"{', ...' * (len(indices) > 16)}. Nothing more was saved; if the data is sound, try "
            "a lower --optimizer_lr, or --gradient_clip"
        )
