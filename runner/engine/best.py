"""Best scores and early stopping: which validation, and so which checkpoint, is the best."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from runner.hooks import StrategyHooks


@dataclass(frozen=True)
class Criteria:
    """Says which scores count in a stage, and whether higher or lower is better.

    Args:
        directions: Whether higher is better, for each metric that has a best checkpoint. The first
            is the main score. If there are none, that is the loss. See `metrics.score_directions`.
        strategy: The strategy's hooks, which may name a score of their own for this stage.
    """

    directions: Mapping[str, bool]
    strategy: StrategyHooks

    @property
    def higher_is_better(self) -> bool:
        """The direction of the main score."""
        return next(iter(self.directions.values()), False)

    @property
    def stage_score(self) -> str | None:
        """The name of the strategy's score, which early stopping and plateau schedulers follow."""
        return self.strategy.stage_score if isinstance(self.strategy.stage_score, str) else None

    @property
    def stage_higher_is_better(self) -> bool:
        """The direction for early stopping. A strategy's own score is always minimised."""
        return self.higher_is_better and not self.stage_score


@dataclass
class BestScores:
    """Tracks the best validation by each score, and counts validations for early stopping.

    Args:
        by_score: The best validation so far for each score, the main score first.
        validation_data: Each validation set's sample count and checksum, by its scores' prefix.
        group: The strategy's `best_among()` value. Scores compete only while it stays the same.
        best_score: For early stopping, this stage's best value, negated if higher is better.
        best_step: The step at which the stage reached it, which is the stage's best checkpoint.
        num_bad_validations: How many validations in a row have not beaten it.
    """

    by_score: dict[str, dict[str, Any]] = field(default_factory=dict)
    validation_data: dict[str, tuple[int, int]] = field(default_factory=dict)
    group: Any = None
    best_score: float = math.inf
    best_step: int | None = None
    num_bad_validations: int = 0

    def main_score(self, criteria: Criteria) -> str | None:
        """Return the name of the score that picks the best checkpoint: a metric, or the loss."""
        return next(iter(criteria.directions or self.by_score), None)

    def update(
        self, validation: dict[str, Any], losses: Mapping[str, str | None], criteria: Criteria
    ) -> None:
        """Keep a validation as the best for each score that it strictly improves.

        Args:
            validation: Its `metrics`, `samples`, `epoch` and `step`.
            losses: The name of each validation set's loss, by the prefix of that set's scores.
        """
        for prefix, loss in losses.items():
            directions = criteria.directions or ({loss: False} if loss else {})
            for name, higher_is_better in directions.items():
                score, sign = prefix + name, -1 if higher_is_better else 1
                best = math.inf
                if score in self.by_score:
                    best = sign * self.by_score[score]["metrics"][score]
                if sign * validation["metrics"].get(score, math.nan) < best:
                    self.by_score[score] = validation

    def set_group(self, group: Any) -> None:
        """Forget the best scores if the strategy's `best_among()` value has changed."""
        if group != self.group:
            self.group, self.by_score, self.best_score = group, {}, math.inf

    def checkpoint_suffixes(self, step: int, main: str | None) -> list[str | None]:
        """List the scores whose best checkpoint is the one of this step. None is the main score."""
        names = [name for name, best in self.by_score.items() if best["step"] == step]
        return [None if name == main else name for name in names]

    def count_validation(self, score: float, step: int, criteria: Criteria) -> None:
        """Count a validation towards early stopping."""
        signed = -score if criteria.stage_higher_is_better else score
        if signed < self.best_score:
            self.best_score, self.best_step, self.num_bad_validations = signed, step, 0
        else:
            self.num_bad_validations += 1

    def should_stop(self, patience: int) -> bool:
        return 0 < patience <= self.num_bad_validations

    def reset_patience(self) -> None:
        self.best_score, self.num_bad_validations = math.inf, 0

    def discard_incomparable(
        self, data: Mapping[str, tuple[int, int]], compare_checksums: bool, discard_all: bool
    ) -> list[str | None]:
        """Forget the best scores on validation sets that have changed, as on a resume.

        Return the suffixes of the best checkpoints that are now out of date.

        Args:
            data: The current `validation_data`.
            compare_checksums: False compares only the sample counts.
            discard_all: Whether to treat every set as changed.
        """
        before, self.validation_data = self.validation_data, {**self.validation_data, **data}
        changed = set(self.validation_data) if discard_all else set()
        for prefix, (samples, checksum) in data.items():
            old_samples, old_checksum = before.get(prefix, (samples, checksum))
            if old_samples != samples or (compare_checksums and old_checksum != checksum):
                changed.add(prefix)
        outdated = [score for score in self.by_score if _prefix_of(score, before) in changed]
        self.by_score = {s: best for s, best in self.by_score.items() if s not in outdated}
        if "" not in changed:  # the first validation set, which has the main score
            return [*outdated]
        self.reset_patience()
        return [*outdated, None] if outdated else []  # None stands for the main score's file


def _prefix_of(score: str, prefixes: Collection[str]) -> str:
    return max((prefix for prefix in prefixes if score.startswith(prefix)), key=len, default="")
