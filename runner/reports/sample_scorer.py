"""Scoring each sample with the run's own metrics, for a task whose report does not."""

import io
import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from runner.callbacks.logger import not_logging
from runner.console import console, notice
from runner.runtime.distributed import as_only_process
from runner.samples import Batch, map_tensors, tensors_in
from runner.task import SampleScores, Task

WORST_COUNT = 5
#: A metric is dropped once it has taken this long, and most of the pass's time.
_MAX_SECONDS, _MAX_FRACTION = 30, 0.7


@dataclass
class SampleScorer:
    """Gives each sample to a new instance of each metric, and keeps the worst ones' previews.

    Args:
        metrics: For each name, a function that builds the metric.
        directions: Whether higher is better, for the metrics that say so.
        task: What draws the previews. Another process's copy has none.
        has_sample_losses: Whether a batch is one sample, so that its losses are that sample's.
    """

    metrics: dict[str, Callable[[], Any]]
    directions: dict[str, bool]
    task: Task | None
    has_sample_losses: bool
    rows: dict[int, dict[str, float]] = field(default_factory=dict)
    previews: dict[int, dict[str, np.ndarray]] = field(default_factory=dict)
    _seconds: dict[str, float] = field(default_factory=dict)
    _start: float = field(default_factory=time.monotonic)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"metrics": {}, "task": None}  # Another process needs only the results.

    def update(self, prediction: Any, batch: Batch, losses: Mapping[str, torch.Tensor]) -> None:
        tensors = tensors_in((prediction, batch.inputs, batch.target, batch.extras))
        if len(batch) > 1 and any(tensor.shape[:1] != (len(batch),) for tensor in tensors):
            self._drop(*self.metrics)  # A collate_fn has joined the samples in its own way.
        for row, index in enumerate(batch.indices):
            scores = self.rows[index] = {}
            if batch.target is not None and self.metrics:
                sample = _take_row(prediction, batch, row)
                for name in [*self.metrics]:
                    scores |= self._score(name, *sample)
            if self.has_sample_losses:
                scores |= {k: float(loss) for k, loss in losses.items() if k not in scores}
                self.directions |= {k: False for k in [*losses][:1] if k not in self.directions}
            if self.task and index in self._worst_of([*self.previews, index]):
                self._keep_worst(
                    self.previews | {index: self.task.pictures(prediction, batch, row)}
                )

    def _score(self, name: str, prediction: Any, batch: Batch) -> dict[str, float]:
        start = time.monotonic()
        try:
            with _isolated():
                metric = self.metrics[name]()
                metric.update(prediction, batch)
                scores = metric.compute()
        except Exception:  # Many metrics, such as R², are not defined for one sample.
            self._drop(name)
            return {}
        now = time.monotonic()
        total = self._seconds[name] = self._seconds.get(name, 0) + now - start
        if total > max(_MAX_SECONDS, _MAX_FRACTION * (now - self._start)):
            notice(f"{name} is too slow to be computed for each sample")
            self._drop(name)
            return {}
        return {name: scores[name]} if name in scores else {}

    def _drop(self, *names: str) -> None:
        if self.previews and next(iter(self.directions), None) in names:
            self.task, self.previews = None, {}  # They were chosen by that metric.
        for name in names:
            self.metrics.pop(name, None)
            self.directions.pop(name, None)
            for row in self.rows.values():
                row.pop(name, None)

    def _worst_of(self, indices: list[int]) -> list[int]:
        label = next(iter(self.directions), "")

        def sort_key(index: int) -> tuple[float, int]:
            value = self.rows[index][label] * (1 if self.directions[label] else -1)
            return -math.inf if math.isnan(value) else value, index

        return sorted((i for i in indices if label in self.rows[i]), key=sort_key)[:WORST_COUNT]

    def _keep_worst(self, previews: dict[int, dict[str, np.ndarray]]) -> None:
        self.previews = {index: previews[index] for index in self._worst_of([*previews])}

    def merge(self, other: Self) -> None:
        if not other.rows:
            return
        dropped = {*self.directions} ^ {*other.directions} if self.rows else set()
        self.rows, self.directions = self.rows | other.rows, self.directions | other.directions
        self.previews |= other.previews
        self._drop(*dropped)
        self._keep_worst(self.previews)

    def sample_scores(self) -> SampleScores | None:
        for label, higher_is_better in self.directions.items():
            if any(label in row for row in self.rows.values()):
                return SampleScores(self.rows, label, higher_is_better)
        return None


@contextmanager
def _isolated() -> Iterator[None]:
    """Keep a metric from printing, from logging, and from waiting for the other processes."""
    with (
        warnings.catch_warnings(action="ignore"),
        console.muted(),
        redirect_stdout(io.StringIO()),
        not_logging(),
        as_only_process(),
    ):
        yield


def _take_row(prediction: Any, batch: Batch, row: int) -> tuple[Any, Batch]:
    if len(batch) == 1:
        return prediction, batch

    def take(value: Any) -> Any:
        return map_tensors(lambda tensor: tensor[row : row + 1], value)

    inputs, target, extras, outputs = take(
        (batch.inputs, batch.target, batch.extras, batch.outputs)
    )
    return take(prediction), Batch(inputs, target, extras, [batch.indices[row]], outputs)
