"""The training loop: step, log, validate, save."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from runner.callbacks.base import Callback, Pass, Record, during
from runner.callbacks.logger import Collected, Logger
from runner.console import notice, warn
from runner.data.concat import locate, members_of
from runner.engine.checkpointer import gather_process_states, save_checkpoint, save_elsewhere
from runner.engine.context import TrainingContext
from runner.engine.evaluator import Evaluator, summarise
from runner.engine.meters import Meter, Row, merge_rows, series_of, timed
from runner.engine.plan import last_step_of_stage, run_is_over, stage_is_over
from runner.engine.step import TrainingStep
from runner.errors import FolderLost, Interrupted, OutOfMemory, RunStopped, UserError
from runner.hooks import LossHooks, hooks_of
from runner.runtime.devices import Devices
from runner.runtime.host_copy import HostCopy
from runner.runtime.signals import StopRequest
from runner.samples import Batch, Phase

_MAX_NAMED_SAMPLES = 16


class Trainer:
    """Trains one stage of a run, from wherever its `TrainerState` stands."""

    def __init__(self, context: TrainingContext, logger: Logger, stop: StopRequest) -> None:
        self._context, self._logger, self._stop = context, logger, stop
        self._callbacks = cast(Callback, logger)
        self._state, self._options = context.state, context.config.options
        self._loader, self._world = context.train_loader, context.devices.world
        self._report_progress = hooks_of(context.model.module.loss, LossHooks).training_progressed
        self._epoch_seconds = 0.0
        #: Finishes the log that `_start_log` has begun.
        self._pending_log: Callable[[], None] | None = None

    def train(self) -> None:
        """Train to the end of the stage. Each epoch is validated if that is due, and saved."""
        state = self._state
        try:
            if state.needs_validation:
                self._validate_and_save()
            while not self._stage_is_over():
                epoch, first_step = state.epoch + 1, state.step
                self._train_epoch(epoch)
                is_due = self._validation_is_due(epoch, first_step)
                state.validation_pending = is_due or self._stage_is_over()
                self._validate_and_save()
        except FolderLost as error:
            if self._options.no_checkpoints or not self._world.is_main_process:
                raise
            state.validation_pending |= self._stage_is_over()
            advice = f"to go on, use --resume {save_elsewhere(self._context)}"
            raise FolderLost(f"{error}. Saved at step {state.step}; {advice}") from None

    def _train_epoch(self, epoch: int) -> None:
        """Train to the end of the epoch, or to a validation step, a signal or the stage's end."""
        state, options, start = self._state, self._options, time.perf_counter()
        with during(self._callbacks, self._start_epoch(epoch)):
            for load_time, batches in timed(self._load_steps(epoch)):
                if self._stop_signal():
                    break
                step = self._new_step(batches)
                with self._finishing_log(), self._saving_after(OutOfMemory):
                    step.execute()
                self._count_step(step, load_time)
                if self._stage_is_over() or self._is_validation_step():
                    break
                if state.step % options.log_frequency == 0:
                    self._start_log()
                    if not _is_asynchronous(self._context.devices):
                        self._finish_log()
                every = options.checkpoint_frequency
                if every and state.step % every == 0 and not self._epoch_is_over():
                    self._log()  # First, so that a loss of NaN stops the run before it saves.
                    self._save(gather_process_states(self._context))
            self._log()
        self._epoch_seconds += time.perf_counter() - start
        if self._epoch_is_over():
            state.epoch, state.samples_in_epoch = epoch, 0
            for scheduler in self._context.optimizers.schedulers:
                scheduler.step("epoch")
            self._callbacks.epoch_finished(epoch, self._epoch_seconds)
            self._epoch_seconds = 0.0

    def _start_epoch(self, epoch: int) -> Pass:
        """Switch to training mode, and describe the epoch for the callbacks."""
        plan, state, sampler = self._context.plan, self._state, self._loader.sampler
        self._context.set_train_mode()
        self._meter = Meter()
        self._schedule_steps = plan.schedule_length(state).steps or math.inf
        self._stage_end = plan.projected_end(state, state.stage).step
        last_epoch = max(plan.projected_end(state).latest_epoch, epoch)
        done = sampler.steps() - sampler.steps(state.samples_in_epoch)
        samples, steps = sampler.own_length()
        last_step = last_step_of_stage(plan.stages, state)
        if math.isfinite(last_step):
            steps = int(min(steps or math.inf, done + last_step - state.step))
        return Pass("training", epoch, last_epoch, state.step, samples, steps, done)

    def _new_step(self, batches: list[Batch]) -> TrainingStep:
        state = self._state
        (_, schedule_start), (_, stage_start) = state.schedule_start, state.stage_start
        self._report_progress(min((state.step - schedule_start) / self._schedule_steps, 1))
        fraction = min((state.step + 1 - stage_start) / (self._stage_end - stage_start), 1)
        self._warn_if_ragged(batches)
        return TrainingStep(self._context, batches, state.step + 1, fraction)

    def _warn_if_ragged(self, batches: list[Batch]) -> None:
        if len(batches) > math.ceil(sum(map(len, batches)) / self._loader.sampler.per_call):
            effect = (
                "each batch runs in smaller parts, which is slower and changes BatchNorm's "
                "statistics"
            )
            if len({batch.target is None for batch in batches}) > 1:
                warn(f"only some training samples have labels, so {effect}")
            elif "teacher_inputs" in batches[0].extras:
                warn(f"the training samples or the teacher's differ in shape, so {effect}")
            else:
                warn(
                    f"the training samples differ in shape, so {effect}; --collate_fn can pad them"
                )

    def _count_step(self, step: TrainingStep, load_time: float) -> None:
        self._state.step += 1
        self._loader.finish_step()
        self._state.samples_in_epoch += self._loader.sampler.per_step
        self._state.history[-1]["steps"] += 1
        self._meter.add(step.logged | {"load": load_time}, step.batches)
        self._callbacks.batch_finished(step.number, step.batches, step.predictions)

    def _log(self) -> None:
        """Log all steps so far."""
        self._start_log()
        self._finish_log()

    def _start_log(self) -> None:
        """Start copying the recent steps' values to the host, without waiting for them."""
        self._finish_log()
        if self._meter:
            rows, collected = self._meter.start_taking(), self._logger.set_aside()
            self._pending_log = partial(self._send_log, rows, collected)

    @contextmanager
    def _finishing_log(self) -> Iterator[None]:
        """Finish the previous step's log after the block, which has given the GPU new work."""
        try:
            yield
        except Exception:
            if self._world.size == 1:  # A NaN in the previous step may be the cause.
                self._finish_log()
            raise
        self._finish_log()

    def _finish_log(self) -> None:
        pending, self._pending_log = self._pending_log, None
        if pending:
            pending()

    def _send_log(
        self, take_rows: Callable[[], tuple[list[Row], float]], collected: HostCopy[Collected]
    ) -> None:
        """Log some steps' means over all processes. A loss of NaN stops the run."""
        own_rows, seconds = take_rows()
        by_step = list(zip(*self._world.gather(own_rows), strict=True))
        for step, by_rank in enumerate(by_step, start=self._state.step - len(own_rows) + 1):
            for values, indices in by_rank:
                if not math.isfinite(next(iter(values.values()))):
                    raise self._diverged(step, indices)
        rows = [merge_rows([row for row in by_rank if row.indices]) for by_rank in by_step]
        means, indices = merge_rows(rows)
        epoch, step = self._state.epoch + 1, self._state.step
        rates = tuple(self._context.optimizers.learning_rates())
        series, speed = series_of(rows), len(rows) / seconds
        record = Record(
            "training", epoch, step, len(indices), means, series, speed, {}, rates, seconds
        )
        self._logger.logged_late(record, collected)

    def _validate_and_save(self) -> None:
        """Validate if that is due, and save even if validation fails. Then obey any signal."""
        state, process_states = self._state, gather_process_states(self._context)
        failure = None
        try:
            if state.needs_validation:
                self._validate()
        except Interrupted as interruption:
            self._stop.signal_number = interruption.exit_status - 128
        except UserError as error:  # All processes raise this together.
            failure = error
        except Exception:
            self._save(process_states)
            raise
        self._save(process_states)
        signal_number = self._stop_signal()  # also a barrier: no process exits before the save
        if failure:
            raise failure
        plan = self._context.plan
        if signal_number and (state.validation_pending or not run_is_over(plan.stages, state)):
            outcome = f"and saved at step {state.step}; to go on: {plan.resume_command}"
            if self._options.no_checkpoints:
                outcome = f"at step {state.step}; under --no_checkpoints nothing is saved"
            raise Interrupted(f"stopped {outcome}", 128 + signal_number)

    def _validate(self) -> None:
        """Validate, then update the best scores, the plateau schedulers and early stopping."""
        context, state, criteria = self._context, self._state, self._context.criteria
        results = Evaluator(context, self._callbacks, self._stop).evaluate()
        losses = {each.prefix: each.loss for each in results if each.phase is Phase.VALIDATION}
        if results:
            state.last_validation = summarise(results, state)
            state.feedback = state.feedback | results[0].feedback
            if losses:
                state.best.set_group(criteria.strategy.best_among())
            # An early stage with a score of its own only prepares the model for the next.
            if not (criteria.stage_score and state.stage + 1 < len(context.plan.stages)):
                state.best.update(state.last_validation, losses, criteria)
            self._callbacks.scored(context.result())
        if losses and state.validation_pending:
            score = state.last_validation["metrics"].get(criteria.stage_score or context.main_score)
            if score is not None:
                for scheduler in context.optimizers.schedulers:
                    scheduler.step_on_score(score)
                state.best.count_validation(score, state.step, criteria)
                if state.best.should_stop(self._options.early_stop):
                    count = state.best.num_bad_validations
                    notice(f"Stopping early: no new best in {count} validations")
        state.validation_pending = state.baseline_pending = False

    def _save(self, process_states: list[dict[str, Any]]) -> None:
        save_checkpoint(self._context, process_states, self._callbacks)

    def _load_steps(self, epoch: int) -> Iterator[list[Batch]]:
        """Yield the epoch's remaining steps. On a bad file or a killed worker, save first."""
        with self._saving_after(UserError):
            yield from self._loader.steps(epoch, self._state.samples_in_epoch, self._state.feedback)

    @contextmanager
    def _saving_after(self, kind: type[UserError]) -> Iterator[None]:
        """If the block raises this kind of error, save the finished steps before stopping."""
        try:
            yield
        except kind as error:
            # A distributed run cannot save here, since the other processes know of no error.
            may_save = self._world.size == 1 and not self._options.no_checkpoints
            if not (may_save and self._state.samples_in_epoch):
                raise
            self._log()
            self._save(gather_process_states(self._context))
            step, resume = self._state.step, self._context.plan.resume_command
            raise UserError(f"{error}. Saved at step {step}; once fixed: {resume}") from None

    def _stop_signal(self) -> int:
        """Return the signal that any process has received, or 0, so that all stop at one step."""
        number = self._world.all_reduce_max(self._stop.signal_number or 0)
        if number:
            self._stop.signal_number = number
        return number

    def _stage_is_over(self) -> bool:
        return stage_is_over(self._context.plan.stages, self._state)

    def _epoch_is_over(self) -> bool:
        return self._loader.epoch_is_over(self._state.samples_in_epoch)

    def _validation_is_due(self, epoch: int, first_step: int) -> bool:
        """Tell whether to validate after training in `epoch` from `first_step` on."""
        if self._options.validation_steps:
            return self._state.step > first_step and self._is_validation_step()
        return self._state.epoch == epoch and epoch % self._options.validation_frequency == 0

    def _is_validation_step(self) -> bool:
        every = self._options.validation_steps
        return every is not None and self._state.step % every == 0

    def _diverged(self, step: int, indices: list[int]) -> RunStopped:
        names, datasets = [], members_of(self._loader.dataset)
        for index in indices[:_MAX_NAMED_SAMPLES]:
            slot, own_index = locate(self._loader.dataset, index)
            names.append(self._context.task.describe_sample(datasets[slot], own_index))
        if len(indices) > _MAX_NAMED_SAMPLES:
            names.append("...")
        return RunStopped(
            f"the loss is not finite at step {step}, on samples {', '.join(names)}. Nothing more "
            "was saved; if the data is sound, try a lower --optimizer_lr, or --gradient_clip"
        )


def _is_asynchronous(devices: Devices) -> bool:
    """Tell whether reading a step's loss at once would leave the device idle."""
    return bool(devices.gpus)
