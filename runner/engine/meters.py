"""Meters: per-batch values that stay on the device until they are logged."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from runner.runtime.host_copy import HostCopy
from runner.samples import Batch

Item = TypeVar("Item")


class Row(NamedTuple):
    """Mean values by name, and the indices of the samples that they are over."""

    values: dict[str, Any]
    indices: list[int]


class Meter:
    """Collects one row of values for each step since the last log."""

    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._start = time.perf_counter()

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, values: dict[str, Any], batches: list[Batch]) -> None:
        self._rows.append(Row(values, [index for batch in batches for index in batch.indices]))

    def take(self) -> tuple[list[Row], float]:
        """Empty the meter. Return its rows as floats, and their seconds. It syncs the GPU."""
        start = self._start
        rows, _ = self.start_taking()()
        return rows, max(time.perf_counter() - start, 1e-9)

    def start_taking(self) -> Callable[[], tuple[list[Row], float]]:
        """Empty the meter without waiting. Return a function that gives what `take` does."""
        rows, self._rows = self._rows, []
        tensors = [v for row in rows for v in row.values.values() if torch.is_tensor(v)]
        copy = HostCopy(torch.stack(tensors) if tensors else torch.empty(0))
        start, self._start = self._start, time.perf_counter()
        seconds = max(self._start - start, 1e-9)

        def finish() -> tuple[list[Row], float]:
            numbers, plain_rows = iter(copy.wait().tolist()), []
            for values, indices in rows:
                plain = {k: next(numbers) if torch.is_tensor(v) else v for k, v in values.items()}
                plain_rows.append(Row(_without_unmeasured(plain), indices))
            return plain_rows, seconds

        return finish


def _without_unmeasured(values: dict[str, float]) -> dict[str, float]:
    """Drop NaN values beside a finite loss: the batch had nothing to measure for them."""
    if not math.isfinite(next(iter(values.values()))):
        return values
    return {label: value for label, value in values.items() if not math.isnan(value)}


def merge_rows(rows: Sequence[Row]) -> Row:
    """Average rows into one, weighting each by its number of samples."""
    means = {}
    for label, column in series_of(rows).items():
        counts = [len(row.indices) for row in rows if label in row.values]
        mean = sum(value * count for value, count in zip(column, counts, strict=True)) / sum(counts)
        means[label] = column[0] if len(set(column)) == 1 else mean  # a constant rate stays exact
    return Row(means, [index for row in rows for index in row.indices])


def series_of(rows: Sequence[Row]) -> dict[str, list[float]]:
    """Regroup rows into a list of values for each name."""
    series: dict[str, list[float]] = {}
    for row in rows:
        for label, value in row.values.items():
            series.setdefault(label, []).append(value)
    return series


def timed(items: Iterable[Item]) -> Iterator[tuple[float, Item]]:
    """Yield each item with the seconds that were spent waiting for it."""
    start = time.perf_counter()
    for item in items:
        yield time.perf_counter() - start, item
        start = time.perf_counter()
