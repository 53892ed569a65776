"""`TrainerState`: how far a run has come, and the keys under which checkpoints store that."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from runner.config.stages import Stage
from runner.engine.best import BestScores

#: The fields that checkpoints store under another key. The keys are a released format.
_STORED_KEYS = {
    "samples_in_epoch": "position",
    "validation_pending": "owes_validation",
    "baseline_pending": "owes_baseline",
    "last_validation": "last",
    "by_score": "bests",
    "group": "best_among",
    "best_score": "to_beat",
    "best_step": "stage_best",
    "num_bad_validations": "stale",
}


@dataclass
class TrainerState:
    """A run's counters and its scores so far.

    Args:
        epoch: The last complete epoch.
        samples_in_epoch: How many samples of the next epoch have been trained on.
        step: The number of steps taken in the whole run.
        stage: The index of the current stage.
        stage_start: The epoch and step at which the current stage began.
        schedule_start: The epoch and step at which the learning rate schedule began.
        validation_pending: Whether the current weights are due to be validated.
        baseline_pending: Whether loaded weights are due to be validated before training. That
            score affects neither the scheduler nor early stopping.
        last_validation: The latest validation's `metrics`, `samples`, `epoch` and `step`.
        history: The data that the weights have been trained on.
        feedback: What the metrics' `feedback()` returned, for `Task.sampling_weights`.
    """

    epoch: int = 0
    samples_in_epoch: int = 0
    step: int = 0
    stage: int = 0
    stage_start: tuple[int, int] = (0, 0)
    schedule_start: tuple[int, int] = (0, 0)
    validation_pending: bool = False
    baseline_pending: bool = False
    last_validation: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    feedback: dict[str, Any] = field(default_factory=dict)
    best: BestScores = field(default_factory=BestScores)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "TrainerState":
        """Read the state from a checkpoint's flat dict. An unknown key raises TypeError."""
        field_of = {key: name for name, key in _STORED_KEYS.items()}
        values = {field_of.get(key, key): value for key, value in dict(stored).items()}
        best = {name: values.pop(name) for name in asdict(BestScores()) if name in values}
        return cls(**values, best=BestScores(**best))

    def to_stored(self) -> dict[str, Any]:
        values = asdict(self)
        values |= values.pop("best")
        return {_STORED_KEYS.get(name, name): value for name, value in values.items()}

    @property
    def latest_epoch(self) -> int:
        """The last epoch that has been trained, even if only in part."""
        return self.epoch + 1 if self.samples_in_epoch else self.epoch

    @property
    def needs_validation(self) -> bool:
        return self.validation_pending or self.baseline_pending

    def begin_stage(self, stage: Stage) -> None:
        """Move on to the next stage, which starts with a new epoch."""
        self.epoch, self.samples_in_epoch = self.latest_epoch, 0
        self.stage += 1
        self.stage_start = (self.epoch, self.step)
        if stage.sets_schedule:
            self.schedule_start = self.stage_start
        self.best = replace(self.best, best_step=None)  # a copy: shallow copies of `self` share it
        self.best.reset_patience()

    def scores(self, main_score: str | None) -> dict[str, Any]:
        """Return the last and the best validations, as result.json and checkpoints hold them."""
        bests = self.best.by_score
        return {
            "metrics": {},
            "samples": 0,
            **self.last_validation,
            "best": bests.get(main_score or ""),
            "other_bests": {name: best for name, best in bests.items() if name != main_score},
            "main": main_score,
            "data": {
                prefix.rstrip("/") or "validation": {"samples": samples, "checksum": checksum}
                for prefix, (samples, checksum) in self.best.validation_data.items()
            },
        }
