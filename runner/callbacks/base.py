"""The events of a run, and what they carry."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from runner.samples import Batch


@dataclass(frozen=True)
class Pass:
    """One pass over a dataset. After a resume, some of its batches may be done already."""

    phase: str
    epoch: int
    step: int
    samples: int
    batch_size: int
    batches_done: int = 0

    @property
    def batches(self) -> int:
        return math.ceil(self.samples / self.batch_size)


@dataclass(frozen=True)
class Record:
    """A few training steps, or a whole validation or inference pass.

    Args:
        values: Losses, metrics, "lr" and "load" (seconds of waiting for a batch), averaged.
        series: The same for each batch.
        speed: Batches per second.
    """

    phase: str
    epoch: int
    step: int
    values: dict[str, float]
    series: dict[str, list[float]]
    speed: float


class Callback:
    def pass_started(self, current: Pass) -> None: ...

    def batch_finished(self, step: int, batches: list[Batch], predictions: list[Any]) -> None: ...

    def pass_finished(self) -> None: ...

    def logged(self, record: Record) -> None: ...

    def epoch_finished(self, epoch: int, step: int, seconds: float) -> None: ...

    def scored(self, last: dict[str, Any], best: dict[str, Any]) -> None: ...

    def close(self) -> None: ...


class Callbacks:
    """Passes each event on to every callback."""

    def __init__(self) -> None:
        self._all: list[Callback] = []

    def add(self, callback: Callback) -> None:
        self._all.append(callback)

    @contextmanager
    def during(self, current: Pass) -> Iterator[None]:
        with ExitStack() as finishing:
            for callback in self._all:
                callback.pass_started(current)
                finishing.callback(callback.pass_finished)
            yield

    def batch_finished(self, step: int, batches: list[Batch], predictions: list[Any]) -> None:
        for callback in self._all:
            callback.batch_finished(step, batches, predictions)

    def logged(self, record: Record) -> None:
        for callback in self._all:
            callback.logged(record)

    def epoch_finished(self, epoch: int, step: int, seconds: float) -> None:
        for callback in self._all:
            callback.epoch_finished(epoch, step, seconds)

    def scored(self, last: dict[str, Any], best: dict[str, Any]) -> None:
        for callback in self._all:
            callback.scored(last, best)

    def close(self) -> None:
        for callback in self._all:
            callback.close()
