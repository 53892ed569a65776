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
from runner.engine.context import Context
from runner.engine.evaluator import Evaluator
from runner.engine.meters import Meter, merged, series_of, timed
from runner.engine.state import TrainerState, run_is_over, stage_is_over, stops_early
from runner.engine.step import take_step
from runner.errors import FolderLost, Interrupted, OutOfMemory, RunStopped, UserError
from runner.runtime.seeding import get_rng_state
from runner.runtime.signals import StopRequest
from runner.samples import Batch


class Trainer:
    def __init__(
        self, context: Context, state: TrainerState, callbacks: Callback, stop: StopRequest
    ) -> None:
        assert context.updater
        self._context, self._state, self._callbacks, self._stop = context, state, callbacks, stop
        self._options = context.config.options
        self._stages = context.plan.stages
        self._loader = context.loaders["training"]
        self._updater = context.updater
        self._world = context.devices.world

    def train(self) -> None:
        try:
            self._train_stage()
        except FolderLost as error:
            if self._options.no_checkpoints or not self._world.is_main_process:
                raise
            self._state.owes_validation |= stage_is_over(self._stages, self._state)
            folder = save_elsewhere(self._context, self._state)
            raise FolderLost(
                f"{error}. Saved at step {self._state.step}; to go on, use --resume {folder}"
            ) from None

    def _train_stage(self) -> None:
        state = self._state
        if state.owes_validation or state.owes_baseline:
            self._validate_and_save()
        while not stage_is_over(self._stages, state):
            epoch = state.epoch + 1
            self._train_epoch()
            is_due = state.epoch == epoch and epoch % self._options.validation_frequency == 0
            state.owes_validation = is_due or stage_is_over(self._stages, state)
            self._validate_and_save()

    def _train_epoch(self) -> None:
        """To the end of the epoch, unless the stage ends or a signal comes first."""
        context, state, options = self._context, self._state, self._options
        epoch, sampler = state.epoch + 1, self._loader.sampler
        steps, left = sampler.steps(), sampler.steps(state.position)
        last_epoch = context.plan.projected_end(state).latest_epoch
        current = Pass(
            "training", epoch, last_epoch, state.step, sampler.own_samples, steps, steps - left
        )
        schedule_start, stage_start = state.schedule_start[1], state.stage_start[1]
        schedule_steps = context.plan.schedule_length(state)[1]
        stage_steps = context.plan.projected_end(state, state.stage).step - stage_start
        tell_loss = optional_method(context.parallel_model.module.loss, "training_progressed", 1)
        context.parallel_model.train()
        context.auxiliary.set_training(True)
        meter, start = Meter(), time.perf_counter()
        with during(self._callbacks, current):
            for load_time, batches in timed(self._steps(epoch, meter)):
                if self._agreed_signal():
                    break
                rates, number = self._updater.rates(), state.step + 1
                if tell_loss:
                    tell_loss((state.step - schedule_start) / schedule_steps)
                share = (number - stage_start) / stage_steps
                try:
                    losses, predictions = take_step(context, batches, number, share)
                except OutOfMemory as error:
                    raise self._after_saving(error, meter, epoch) from None
                state.step += 1
                state.position += sampler.per_step
                state.history[-1]["steps"] += 1
                meter.add(losses | rates | {"load": load_time}, batches)
                self._callbacks.batch_finished(state.step, batches, predictions)
                if stage_is_over(self._stages, state):
                    break
                if state.step % options.log_frequency == 0:
                    self._log(meter, epoch)
                every = options.checkpoint_frequency
                if every and state.step % every == 0 and sampler.steps(state.position):
                    self._log(meter, epoch)  # which finds a loss that is not finite
                    save_state(context, state, self._gather_randomness(), self._callbacks)
            self._log(meter, epoch)
        if not sampler.steps(state.position):
            state.epoch, state.position = epoch, 0
            self._updater.count_epoch()
            self._callbacks.epoch_finished(epoch, time.perf_counter() - start)

    def _steps(self, epoch: int, meter: Meter) -> Iterator[list[Batch]]:
        """The epoch's batches. A bad file or a killed worker costs no finished step."""
        state = self._state
        try:
            yield from self._loader.steps(epoch, state.position, state.feedback)
        except UserError as error:
            raise self._after_saving(error, meter, epoch) from None

    def _after_saving(self, error: UserError, meter: Meter, epoch: int) -> UserError:
        """Save the finished steps, and return the error to raise.

        Several processes could not agree to save here.
        """
        state = self._state
        if self._world.size > 1 or not state.position or self._options.no_checkpoints:
            return error
        self._log(meter, epoch)
        save_state(self._context, state, self._gather_randomness(), self._callbacks)
        resume = self._context.plan.resume_command
        return UserError(f"{error}. Saved at step {state.step}; once mended: {resume}")

    def _log(self, meter: Meter, epoch: int) -> None:
        if not meter:
            return
        own_rows, speed = meter.take()
        first_step = self._state.step - len(own_rows) + 1
        by_step = list(zip(*self._world.gather(own_rows), strict=True))
        for step, shares in enumerate(by_step, start=first_step):
            for values, indices in shares:
                if not math.isfinite(next(iter(values.values()))):
                    raise self._diverged(step, indices)
        rows = [merged(shares) for shares in by_step]
        means, indices = merged(rows)
        step = self._state.step
        record = Record("training", epoch, step, len(indices), means, series_of(rows), speed)
        self._callbacks.logged(replace(record, rates=tuple(self._updater.rates())))

    def _validate_and_save(self) -> None:
        state, failure = self._state, None
        randomness = self._gather_randomness()
        try:
            if state.owes_validation or state.owes_baseline:
                self._validate()
        except Interrupted as interruption:
            self._stop.signal_number = interruption.exit_status - 128
        except UserError as error:
            failure = error
        except Exception:
            save_state(self._context, state, randomness, self._callbacks)
            raise
        # Also after a failure: a bad validation file must not cost the epoch.
        save_state(self._context, state, randomness, self._callbacks)
        signal_number = self._agreed_signal()  # no process ends before the checkpoint is whole
        if failure:
            raise failure
        if signal_number and (state.owes_validation or not run_is_over(self._stages, state)):
            outcome = (
                f"and saved at step {state.step}; to go on: {self._context.plan.resume_command}"
            )
            if self._options.no_checkpoints:
                outcome = f"at step {state.step}; under --no_checkpoints nothing is saved"
            raise Interrupted(f"stopped {outcome}", 128 + signal_number)

    def _validate(self) -> None:
        state = self._state
        score = Evaluator(self._context, self._callbacks, self._stop).validate(state)
        if score is not None and state.owes_validation:
            self._updater.validated(score)
            signed = -score if self._context.steers_upwards else score
            if signed < state.to_beat:
                state.to_beat, state.stale, state.stage_best = signed, 0, state.step
            else:
                state.stale += 1
            if stops_early(self._stages[state.stage], state):
                notice(f"Stopping early: no new best in {state.stale} validations")
        state.owes_validation = state.owes_baseline = False

    def _agreed_signal(self) -> int:
        """A signal that reaches any process stops all of them, at the same step."""
        number = self._world.all_reduce_max(self._stop.signal_number or 0)
        if number:
            self._stop.signal_number = number
        return number

    def _gather_randomness(self) -> list[dict[str, object]]:
        return self._world.gather(get_rng_state(self._context.devices))

    def _diverged(self, step: int, indices: list[int]) -> RunStopped:
        places = [locate(self._loader.dataset, index) for index in indices[:16]]
        names = [self._context.task.describe_sample(*place) for place in places]
        return RunStopped(
            f"the loss is not finite at step {step}, on samples {', '.join(names)}"
            f"{', ...' * (len(indices) > 16)}. Nothing more was saved; if the data is sound, try "
            "a lower --optimizer_lr, or --gradient_clip"
        )
