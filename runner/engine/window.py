"""The values of the batches since the last log, kept on their device until they are needed."""

import math
import time
from typing import Any

import torch

from runner.samples import Batch

Series = dict[str, list[float]]


class Window:
    def __init__(self) -> None:
        self.clear()

    def __len__(self) -> int:
        return len(self.indices)

    def clear(self) -> None:
        self.indices: list[list[int]] = []
        self._rows: list[dict[str, Any]] = []
        self._start = time.perf_counter()

    def add(self, values: dict[str, Any], batches: list[Batch]) -> None:
        self._rows.append(values)
        self.indices.append([index for batch in batches for index in batch.indices])

    def series(self) -> Series:
        columns: dict[str, list[Any]] = {}
        for row in self._rows:
            for label, value in row.items():
                columns.setdefault(label, []).append(value)
        return {
            label: torch.stack(column).tolist() if isinstance(column[0], torch.Tensor) else column
            for label, column in columns.items()
        }

    @staticmethod
    def first_non_finite(series: Series) -> int | None:
        """The first row at which the first label, the one that is minimised, is NaN or infinite."""
        objective = next(iter(series.values()))
        return next((row for row, loss in enumerate(objective) if not math.isfinite(loss)), None)

    def summary(self, series: Series) -> tuple[dict[str, float], Series, float]:
        """Means over the samples, the series themselves, and batches per second."""
        means = {}
        for label, column in series.items():
            counts = [
                len(row) for row, has in zip(self.indices, self._rows, strict=True) if label in has
            ]
            means[label] = sum(v * n for v, n in zip(column, counts, strict=True)) / sum(counts)
        return means, series, len(self) / (time.perf_counter() - self._start)
