"""The paired bootstrap: how much the gap between two models depends on the choice of samples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

#: Takes R×N counts of how often each sample is drawn, and returns a score for each of the R rows.
Statistic = Callable[[np.ndarray], np.ndarray]
RESAMPLES = 2000
_MAX_ROWS_AT_ONCE, _MAX_COUNTS_AT_ONCE = 200, 500_000


@dataclass(frozen=True)
class Interval:
    """The range that holds the middle 95 % of the resampled differences."""

    low: float
    high: float


def weighted_mean(values: np.ndarray, weights: np.ndarray) -> Statistic:
    """Return the statistic of a score that is a weighted mean over the samples."""
    totals = np.where(weights > 0, values * weights, 0)

    def statistic(counts: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # A draw may have only samples of no weight.
            return np.asarray(counts @ totals / (counts @ weights))

    return statistic


def resamples(samples: int) -> Iterator[np.ndarray]:
    """Yield arrays of counts, each row a draw of `samples` with replacement. They are seeded."""
    generator = np.random.default_rng(0)
    rows = min(max(_MAX_COUNTS_AT_ONCE // samples, 1), _MAX_ROWS_AT_ONCE)
    for start in range(0, RESAMPLES, rows):
        draws = generator.integers(samples, size=(min(rows, RESAMPLES - start), samples))
        yield np.array([np.bincount(draw, minlength=samples) for draw in draws], dtype=float)


def percentile_interval(differences: np.ndarray) -> Interval:
    low, high = np.percentile(differences[np.isfinite(differences)], [2.5, 97.5]).tolist()
    return Interval(low, high)
