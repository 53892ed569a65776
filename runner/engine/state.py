"""How far a run has come, and how far it has to go."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.config.stages import Stage
from runner.data.sampler import BatchSampler


@dataclass
class TrainerState:
    """A run's place, and its scores so far. All plain values, since checkpoints hold them.

    Args:
        epoch: The last epoch that is complete.
        position: How many samples of the next epoch have been trained on.
        step: How many steps have been taken in all.
        stage: The index of the present stage.
        stage_start: The epoch and step at which that began.
        schedule_start: Those at which the learning rate's schedule began.
        owes_validation: Whether the present weights are due to be validated.
        owes_baseline: The same for loaded weights, whose score steers nothing.
        last: The latest validation: its metrics, samples, epoch and step.
        bests: The best validation by each score, the main one first.
        validation_data: Each set's sample count and checksum, by the prefix of its scores.
        to_beat: The best main score in this stage, with its sign turned so that lower is better.
        stale: How many validations in a row have not beaten it.
        history: The data that the weights have been trained on.
        feedback: What the metrics have told the task, for its choice of samples.
        best_among: What the strategy has said that the weights behind `bests` share.
        stage_best: The step of this stage's best validation, once it has had one.
    """

    epoch: int = 0
    position: int = 0
    step: int = 0
    stage: int = 0
    stage_start: tuple[int, int] = (0, 0)
    schedule_start: tuple[int, int] = (0, 0)
    owes_validation: bool = False
    owes_baseline: bool = False
    last: dict[str, Any] = field(default_factory=dict)
    bests: dict[str, dict[str, Any]] = field(default_factory=dict)
    validation_data: dict[str, tuple[int, int]] = field(default_factory=dict)
    to_beat: float = math.inf
    stale: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    feedback: dict[str, Any] = field(default_factory=dict)
    best_among: Any = None
    stage_best: int | None = None

    @classmethod
    def after_epoch(cls, epoch: int) -> "TrainerState":
        return cls(epoch, stage_start=(epoch, 0), schedule_start=(epoch, 0))

    @property
    def latest_epoch(self) -> int:
        """The last epoch that has been trained, if only in part."""
        return self.epoch + (self.position > 0)

    def begin_stage(self, stage: Stage) -> None:
        self.epoch, self.position = self.latest_epoch, 0
        self.stage += 1
        self.stage_start = (self.epoch, self.step)
        if stage.sets_schedule:
            self.schedule_start = self.stage_start
        self.to_beat, self.stale, self.stage_best = math.inf, 0, None

    def result(self, main_score: str | None) -> dict[str, Any]:
        others = {name: best for name, best in self.bests.items() if name != main_score}
        best = self.bests.get(main_score or "")
        scores = {"metrics": {}, "samples": 0, **self.last, "best": best, "other_bests": others}
        data = {
            prefix.rstrip("/") or "validation": {"samples": samples, "checksum": checksum}
            for prefix, (samples, checksum) in self.validation_data.items()
        }
        return scores | {"main": main_score, "data": data}


def stops_early(stage: Stage, state: TrainerState) -> bool:
    return 0 < stage.config.options.early_stop <= state.stale


def stage_is_over(stages: Sequence[Stage], state: TrainerState) -> bool:
    stage = stages[state.stage]
    return stops_early(stage, state) or _has_reached(_stage_end(stage, state), state)


def run_is_over(stages: Sequence[Stage], state: TrainerState) -> bool:
    if state.stage == len(stages) - 1:
        return stage_is_over(stages, state)
    return _has_reached(_run_end(stages[state.stage]), state)


def how_to_go_on(stages: Sequence[Stage], state: TrainerState) -> str:
    """What has ended a run, as the way to lift it."""
    stage = stages[state.stage]
    last_epoch, last_step = _run_end(stage)
    ends = {
        "raise --total_epochs": state.epoch >= last_epoch,
        "raise --total_steps": state.step >= last_step,
        "raise --early_stop": stops_early(stage, state),
    }
    ways = [way for way, reached in ends.items() if reached]
    return " and ".join(ways) or "give a --config with longer or more stages"


def projected_end(
    stages: Sequence[Stage], samplers: Mapping[int, BatchSampler], state: TrainerState, last: int
) -> TrainerState:
    """Where the run will stand when the stage `last` is over, unless it stops early."""
    place = copy.copy(state)
    while True:
        sampler = samplers[place.stage]
        end_epoch, end_step = _stage_end(stages[place.stage], place)
        per_epoch = sampler.steps()
        done = per_epoch - sampler.steps(place.position)
        left = int(max(min((end_epoch - place.epoch) * per_epoch - done, end_step - place.step), 0))
        epochs, steps = divmod(done + left, per_epoch)
        place.epoch, place.position = place.epoch + epochs, steps * sampler.per_step
        place.step += left
        if place.stage == last or _has_reached(_run_end(stages[place.stage]), place):
            return place
        place.begin_stage(stages[place.stage + 1])


def _has_reached(end: tuple[float, float], state: TrainerState) -> bool:
    return state.epoch >= end[0] or state.step >= end[1]


def _run_end(stage: Stage) -> tuple[float, float]:
    options = stage.config.options
    has_other_end = options.total_steps or stage.length
    unlimited = has_other_end and not stage.config.settings["total_epochs"].changed
    return math.inf if unlimited else options.total_epochs, options.total_steps or math.inf


def _stage_end(stage: Stage, state: TrainerState) -> tuple[float, float]:
    (first_epoch, first_step), (last_epoch, last_step) = state.stage_start, _run_end(stage)
    return (
        min(first_epoch + (stage.epochs or math.inf), last_epoch),
        min(first_step + (stage.steps or math.inf), last_step),
    )
