"""`Callback`: the events of a run, and the data that they carry."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from runner.compat import renamed
from runner.samples import Batch


@dataclass(frozen=True)
class Pass:
    """One pass over a dataset: a training epoch, a validation or an inference.

    Args:
        phase: "training", "validation", "validation2" and so on, or "inference".
        epoch: The epoch that is being trained, or that was trained last.
        last_epoch: The epoch at which the run will end.
        step: The number of training steps before the pass.
        samples: The number of samples for this process, or 0 for a stream of unknown length.
        batches: The number of batches in the pass, or 0 likewise.
        batches_done: How many of them were done before a resume.
    """

    phase: str
    epoch: int
    last_epoch: int
    step: int
    samples: int
    batches: int
    batches_done: int = 0


@renamed(pictures="images")
@dataclass(frozen=True)
class Record:
    """The logged values of a few training steps, or of a whole validation or inference pass.

    Args:
        phase: "training", "validation", "validation2" and so on, or "inference".
        epoch: The epoch that is being trained, or that was trained last.
        step: The number of training steps so far.
        samples: The number of samples that it covers, over all processes.
        values: The means of losses, metrics, "lr" and "load" (seconds of waiting for a batch).
        series: The same values for each batch.
        speed: Batches per second.
        images: The images that metrics have drawn, as H×W×3 arrays.
        rates: The names of the values that are learning rates.
    """

    phase: str
    epoch: int
    step: int
    samples: int
    values: dict[str, float]
    series: dict[str, list[float]]
    speed: float
    images: Mapping[str, Any] = field(default_factory=dict)
    rates: tuple[str, ...] = ("lr",)


class Callback:
    """Receives a run's events, in every process. Your class needs only the methods that it uses."""

    def pass_started(self, current: Pass) -> None:
        """Called before each pass over a dataset."""

    def weights_updated(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Called after each optimizer step, with the model's tensors at full precision."""

    def batch_finished(self, step: int, batches: list[Batch], predictions: list[Any]) -> None:
        """Called after each step of any pass, with one prediction for each batch."""

    def pass_finished(self) -> None:
        """Called after each pass over a dataset, even if it failed."""

    def logged(self, record: Record) -> None:
        """Called with the training losses at each log step, and with every other pass's scores."""

    def epoch_finished(self, epoch: int, seconds: float) -> None:
        """Called after each complete training epoch."""

    def scored(self, result: Mapping[str, Any]) -> None:
        """Called after each validation, with the contents of result.json."""

    def saving(self) -> None:
        """Called just before a checkpoint is written."""

    def published_weights(self) -> Mapping[str, torch.Tensor]:
        """Return tensors to validate and save in place of the model's own, as EMA does."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and plain values to store in checkpoints."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned, when a run is resumed."""

    def close(self) -> None:
        """Called at the end of each stage."""


class _CallbackList:
    def __init__(self, callbacks: Iterable[Any]) -> None:
        self._callbacks = list(callbacks)

    def __getattr__(self, event: str) -> Any:
        handlers = [getattr(each, event) for each in self._callbacks if hasattr(each, event)]
        return lambda *arguments: [handler(*arguments) for handler in handlers]


def combine(callbacks: Iterable[Any]) -> Callback:
    """Combine callbacks into one, which forwards each event to those that have a method for it."""
    return cast(Callback, _CallbackList(callbacks))


@contextmanager
def during(callback: Callback, current: Pass) -> Iterator[None]:
    """Send `pass_started` before the block, and `pass_finished` after it."""
    callback.pass_started(current)
    try:
        yield
    finally:
        callback.pass_finished()
