"""The values of the batches since the last log, kept on their device until they are needed."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from runner.samples import Batch

Item = TypeVar("Item")


class Row(NamedTuple):
    """Means over some samples."""

    values: dict[str, Any]
    indices: list[int]


class Meter:
    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._start = time.perf_counter()

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, values: dict[str, Any], batches: list[Batch]) -> None:
        self._rows.append(Row(values, [index for batch in batches for index in batch.indices]))

    def take(self) -> tuple[list[Row], float]:
        """The rows in plain numbers, and how many came per second. It waits for the device."""
        tensors = [v for row in self._rows for v in row.values.values() if torch.is_tensor(v)]
        numbers = iter(torch.stack(tensors).tolist() if tensors else [])
        rows = []
        for values, indices in self._rows:
            plain = {k: next(numbers) if torch.is_tensor(v) else v for k, v in values.items()}
            rows.append(Row(_without_unmeasured(plain), indices))
        now = time.perf_counter()
        speed = len(rows) / max(now - self._start, 1e-9)
        self._rows, self._start = [], now
        return rows, speed


def _without_unmeasured(values: dict[str, float]) -> dict[str, float]:
    """Beside a finite loss, NaN says that the batch had nothing to measure, as a mean of none."""
    if not math.isfinite(next(iter(values.values()))):
        return values
    return {label: value for label, value in values.items() if not math.isnan(value)}


def merged(rows: Sequence[Row]) -> Row:
    """One row of means over all the rows' samples."""
    means = {}
    for label, column in series_of(rows).items():
        counts = [len(row.indices) for row in rows if label in row.values]
        mean = sum(value * count for value, count in zip(column, counts, strict=True)) / sum(counts)
        means[label] = column[0] if len(set(column)) == 1 else mean  # a constant rate stays exact
    return Row(means, [index for row in rows for index in row.indices])


def series_of(rows: Sequence[Row]) -> dict[str, list[float]]:
    series: dict[str, list[float]] = {}
    for row in rows:
        for label, value in row.values.items():
            series.setdefault(label, []).append(value)
    return series


def timed(items: Iterable[Item]) -> Iterator[tuple[float, Item]]:
    """Each item with the seconds that were spent waiting for it."""
    start = time.perf_counter()
    for item in items:
        yield time.perf_counter() - start, item
        start = time.perf_counter()
