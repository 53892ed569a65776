"""A run's stages with their data, all read and checked before the first one starts."""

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
from runner.engine.state import TrainerState, projected_end
from runner.errors import UserError
from runner.model.loading import facts_in
from runner.runtime.devices import Devices
from runner.runtime.seeding import seed_everything
from runner.task import Task


@dataclass(frozen=True)
class Plan:
    """Everything but `stages` and `stored` is by stage index, for the stages still to come.

    Args:
        stages: With the dataset fallbacks that were taken.
        stored: Each stage's settings in plain values.
        datasets: By names such as "training" and "validation2".
        batchings: Those of the training sets.
        resume_command: What goes on with this run.
    """

    stages: Sequence[Stage]
    stored: Sequence[dict[str, Any]]
    tasks: Mapping[int, Task]
    datasets: Mapping[int, Mapping[str, Any]]
    samplers: Mapping[int, BatchSampler]
    resume_command: str

    def stored_run(self) -> dict[str, Any]:
        """What config.yaml holds. A run that does not train has no use for stages."""
        if self.samplers:
            return stored_run(self.stages, self.stored)
        return self.stored[min(self.datasets)]

    def record_start(self, flag: str, value: Any) -> None:
        for stored in self.stored:
            stored[flag] = value

    def projected_end(self, state: TrainerState, last: int = -1) -> TrainerState:
        return projected_end(self.stages, self.samplers, state, last % len(self.stages))

    def schedule_length(self, state: TrainerState) -> tuple[int, int]:
        """The epochs and steps from the schedule's start to the next stage that sets its own."""
        last = state.stage
        while last + 1 < len(self.stages) and not self.stages[last + 1].sets_schedule:
            last += 1
        end = projected_end(self.stages, self.samplers, state, last)
        return end.latest_epoch - state.schedule_start[0], end.step - state.schedule_start[1]


def make_plan(
    stages: Sequence[Stage],
    first: int,
    devices: Devices,
    checkpoint: Checkpoint | None,
    resume_command: str,
) -> Plan:
    facts: Mapping[str, Any] = facts_in(checkpoint, stages[first].config)
    are_fixed = (
        bool(checkpoint and checkpoint.is_resumed) or not stages[first].config.options.trains
    )
    stages, tasks, datasets, samplers = list(stages), {}, {}, {}
    for index in range(first, len(stages) if stages[first].config.options.trains else first + 1):
        stage, options = stages[index], stages[index].config.options
        title = f" of stage {index + 1}" if len(stages) > 1 else ""
        tasks[index] = build_task(stage.config)
        seed_everything(int(options.seed))
        with console.section(f"Reading the datasets{title}"):
            config, datasets[index] = build_datasets(
                stage.config, tasks[index], devices, facts, are_fixed
            )
            facts, are_fixed = config.facts, True
            if stage.overridden:
                notice(f"Later settings win over this stage's {', '.join(stage.overridden)}")
        stages[index] = replace(stage, config=config)
        if "training" in datasets[index]:
            size = len(datasets[index]["training"])
            samplers[index] = BatchSampler.of(size, "training", options, devices)
        elif options.trains and (stage.length or options.profile):
            raise UserError(f"--training_dataset: there is no data for the training{title}")
        elif options.trains and (flags := _training_flags(config)):
            if not (checkpoint or options.part_weights):
                raise UserError(
                    f"--{flags[0]} is for training, and there is no training data; name some with "
                    "--training_dataset, or score weights with --evaluate --weights FILE"
                )
            warn(f"--{flags[0]} has no effect, since there is no training data")
    stored = [
        stage.config.stored(
            datasets.get(index) or [s.data_name for s in wanted_slots(stage.config)]
        )
        for index, stage in enumerate(stages)
    ]
    return Plan(stages, stored, tasks, datasets, samplers, resume_command)


def _training_flags(config: Config) -> list[str]:
    """The flags that the user has given and that only training reads."""
    flags = [f for f in parameters_of(TrainingOptions) if f not in ("batch_size", "skip_training")]
    for slot in ("optimizer", "scheduler", "strategy"):
        flags += config.slot_settings(slot)
    settings = {flag: config.settings[flag] for flag in flags}
    return [flag for flag, s in settings.items() if s.changed or s.source == COMMAND_LINE]
