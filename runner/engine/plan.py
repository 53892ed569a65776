"""The plan of a run: each stage's config and datasets, and where each stage ends."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from runner.checkpoint.io import Checkpoint
from runner.components.signature import parameters_of
from runner.config.config import COMMAND_LINE, Config
from runner.config.instantiate import build_task
from runner.config.options import TrainingOptions
from runner.config.stages import Stage, stored_run
from runner.console import console, notice, warn
from runner.data.datasets import build_datasets, wanted_slots
from runner.data.sampler import BatchSampler
from runner.engine.state import TrainerState
from runner.errors import UserError
from runner.model.loading import facts_in
from runner.optim.scheduler import TrainingLength
from runner.runtime.devices import Devices
from runner.runtime.seeding import seed_everything
from runner.samples import Phase
from runner.task import Task


@dataclass(frozen=True)
class Plan:
    """A run's stages with their data. The dicts are by stage index, for the remaining stages.

    Args:
        stages: The stages, with the dataset fallbacks that were taken.
        stored: Each stage's settings as plain values.
        datasets: The datasets by names such as "training" and "validation2".
        samplers: The samplers of the training sets. It is empty if the run does not train.
        resume_command: The command that resumes this run.
    """

    stages: Sequence[Stage]
    stored: Sequence[dict[str, Any]]
    tasks: Mapping[int, Task]
    datasets: Mapping[int, Mapping[str, Any]]
    samplers: Mapping[int, BatchSampler]
    resume_command: str

    def stored_run(self) -> dict[str, Any]:
        """Return the contents of config.yaml, which has stages only if the run trains."""
        if self.samplers:
            return stored_run(self.stages, self.stored)
        return self.stored[min(self.datasets)]

    def set_stored(self, flag: str, value: Any) -> None:
        """Change the value that config.yaml and checkpoints record for a flag, in every stage."""
        for stored in self.stored:
            stored[flag] = value

    def projected_end(self, state: TrainerState, last_stage: int | None = None) -> TrainerState:
        """Compute the state at the end of the run or of `last_stage`, ignoring early stopping."""
        end = copy.copy(state)
        if self.samplers[end.stage].is_stream:
            # Its epochs are estimates. Counted from the stage's start, a resume changes nothing.
            (end.epoch, end.step), end.samples_in_epoch = end.stage_start, 0
        last_stage = len(self.stages) - 1 if last_stage is None else last_stage
        while True:
            sampler, stage = self.samplers[end.stage], self.stages[end.stage]
            last_epoch, last_step = _stage_end(stage, end)
            per_epoch = sampler.steps()
            done = per_epoch - sampler.steps(end.samples_in_epoch)
            to_last_epoch = (last_epoch - end.epoch) * per_epoch - done
            left = int(max(min(to_last_epoch, last_step - end.step), 0))
            epochs, steps = divmod(done + left, per_epoch)
            end.epoch, end.samples_in_epoch = end.epoch + epochs, steps * sampler.per_step
            end.step += left
            if end.stage == last_stage or _has_reached(_run_end(stage), end):
                return end
            end.begin_stage(self.stages[end.stage + 1])

    def schedule_length(self, state: TrainerState) -> TrainingLength:
        """Measure the current schedule, from its start to the next stage that sets its own."""
        last = state.stage
        while last + 1 < len(self.stages) and not self.stages[last + 1].sets_schedule:
            last += 1
        end, (first_epoch, first_step) = self.projected_end(state, last), state.schedule_start
        per_epoch = self.samplers[state.stage].steps()
        epochs, steps = end.latest_epoch - first_epoch, end.step - first_step
        samplers = [self.samplers[index] for index in range(state.stage, last + 1)]
        endless = [sampler.steps() for sampler in samplers if not sampler.knows_length]
        if not endless:
            return TrainingLength(epochs, steps, per_epoch)
        if steps >= min(endless):  # It ends with an epoch, and not at a certain step.
            return TrainingLength(epochs, None, None)
        return TrainingLength(None, steps, None)


def make_plan(
    stages: Sequence[Stage],
    first: int,
    devices: Devices,
    checkpoint: Checkpoint | None,
    resume_command: str,
    teacher_facts: Mapping[str, Any] | None = None,
) -> Plan:
    """Build the datasets of all stages from `first` on, so that bad input shows before training.

    In a new training, a teacher's dataset metadata takes the place of the checkpoint's.
    """
    trains = stages[first].config.options.trains
    facts: Mapping[str, Any] = facts_in(checkpoint, stages[first].config)
    facts_are_fixed = not trains or bool(checkpoint and checkpoint.is_resumed)
    if teacher_facts and not facts_are_fixed:
        # The checkpoint may know more of the same data, such as the names of the classes.
        agrees = all(facts.get(name, value) == value for name, value in teacher_facts.items())
        facts = {**facts, **teacher_facts} if agrees else teacher_facts
    stages, tasks, datasets, samplers = list(stages), {}, {}, {}
    last = len(stages) - 1 if trains else first
    for index in range(first, last + 1):
        stage, options = stages[index], stages[index].config.options
        title = f" of stage {index + 1}" if len(stages) > 1 else ""
        tasks[index] = build_task(stage.config)
        seed_everything(int(options.seed))
        with console.section(f"Reading the datasets{title}"):
            config, datasets[index] = build_datasets(
                stage.config, tasks[index], devices, facts, facts_are_fixed
            )
            facts, facts_are_fixed = config.facts, True
            if stage.overridden:
                notice(f"Later settings win over this stage's {', '.join(stage.overridden)}")
        stages[index] = replace(stage, config=config)
        if Phase.TRAINING in datasets[index]:
            training_set = datasets[index][Phase.TRAINING]
            samplers[index] = BatchSampler.for_dataset(
                training_set, Phase.TRAINING, options, devices
            )
        elif trains and (stage.length or options.profile):
            raise UserError(f"--training_dataset: there is no data for the training{title}")
        elif trains and (flags := _training_flags(config)):
            if not (checkpoint or options.part_weights):
                raise UserError(
                    f"--{flags[0]} is for training, and there is no training data; name some with "
                    "--training_dataset, or score weights with --evaluate --weights FILE"
                )
            warn(f"--{flags[0]} has no effect, since there is no training data")
    stored = []
    for index, stage in enumerate(stages):
        used = datasets.get(index) or [slot.data_name for slot in wanted_slots(stage.config)]
        stored.append(stage.config.stored(used))
    return Plan(stages, stored, tasks, datasets, samplers, resume_command)


def _training_flags(config: Config) -> list[str]:
    """List the flags that the user has given and that only training reads."""
    also_elsewhere = {"batch_size", "collate_fn", "skip_training"}
    also_elsewhere.update(parameters_of(config.task_class))
    flags = [flag for flag in parameters_of(TrainingOptions) if flag not in also_elsewhere]
    for slot in ("optimizer", "scheduler", "strategy"):
        flags += config.slot_settings(slot)
    settings = {flag: config.settings[flag] for flag in flags}
    return [flag for flag, s in settings.items() if s.changed or s.source == COMMAND_LINE]


def stage_is_over(stages: Sequence[Stage], state: TrainerState) -> bool:
    stage = stages[state.stage]
    stops_early = state.best.should_stop(stage.config.options.early_stop)
    return stops_early or _has_reached(_stage_end(stage, state), state)


def last_step_of_stage(stages: Sequence[Stage], state: TrainerState) -> float:
    """Return the step at which a limit in steps ends the current stage, or infinity."""
    return _stage_end(stages[state.stage], state)[1]


def run_is_over(stages: Sequence[Stage], state: TrainerState) -> bool:
    if state.stage == len(stages) - 1:
        return stage_is_over(stages, state)
    return _has_reached(_run_end(stages[state.stage]), state)


def how_to_train_longer(stages: Sequence[Stage], state: TrainerState) -> str:
    """Tell the user which limits have ended a run, as advice on lifting them."""
    stage = stages[state.stage]
    last_epoch, last_step = _run_end(stage)
    reached = {
        "raise --total_epochs": state.epoch >= last_epoch,
        "raise --total_steps": state.step >= last_step,
        "raise --early_stop": state.best.should_stop(stage.config.options.early_stop),
    }
    advice = " and ".join(text for text in reached if reached[text])
    return advice or "give a --config with longer or more stages"


def _has_reached(end: tuple[float, float], state: TrainerState) -> bool:
    return state.epoch >= end[0] or state.step >= end[1]


def _run_end(stage: Stage) -> tuple[float, float]:
    """Return the run's last epoch and step. Any other limit lifts the default --total_epochs."""
    options = stage.config.options
    has_other_limit = options.total_steps or stage.length
    unlimited = has_other_limit and not stage.config.settings["total_epochs"].changed
    return math.inf if unlimited else options.total_epochs, options.total_steps or math.inf


def _stage_end(stage: Stage, state: TrainerState) -> tuple[float, float]:
    (first_epoch, first_step), (last_epoch, last_step) = state.stage_start, _run_end(stage)
    return (
        min(first_epoch + (stage.epochs or math.inf), last_epoch),
        min(first_step + (stage.steps or math.inf), last_step),
    )
