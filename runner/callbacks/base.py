"""The events of a run, and what they carry."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from runner.samples import Batch


@dataclass(frozen=True)
class Pass:
    """One pass over a dataset.

    Args:
        phase: "training", "validation", "validation2" and so on, or "inference".
        epoch: The epoch that is trained, or that was trained last.
        last_epoch: The run's last.
        step: The training steps taken before the pass.
        samples: How many this process has to go through.
        batches: How many the pass has.
        batches_done: How many of them were done before a resume.
    """

    phase: str
    epoch: int
    last_epoch: int
    step: int
    samples: int
    batches: int
    batches_done: int = 0


@dataclass(frozen=True)
class Record:
    """A few training steps, or a whole validation or inference pass, over all processes.

    Args:
        samples: How many it covers.
        values: Losses, metrics, "lr" and "load" (seconds of waiting for a batch), averaged.
        series: The same for each batch.
        speed: Batches per second.
        pictures: What the metrics have drawn, as H×W×3 arrays.
        rates: Which of the values are learning rates.
    """

    phase: str
    epoch: int
    step: int
    samples: int
    values: dict[str, float]
    series: dict[str, list[float]]
    speed: float
    pictures: Mapping[str, Any] = field(default_factory=dict)
    rates: tuple[str, ...] = ("lr",)


class Callback:
    """Follows a run. A class of your own needs only the methods that it has a use for."""

    def pass_started(self, current: Pass) -> None: ...

    def weights_updated(self, weights: Mapping[str, torch.Tensor]) -> None:
        """After each update, with the model's live tensors at full precision."""

    def batch_finished(self, step: int, batches: list[Batch], predictions: list[Any]) -> None: ...

    def pass_finished(self) -> None: ...

    def logged(self, record: Record) -> None: ...

    def epoch_finished(self, epoch: int, seconds: float) -> None: ...

    def scored(self, result: Mapping[str, Any]) -> None:
        """After each validation, with what result.json holds."""

    def saving(self) -> None:
        """Just before a checkpoint is written."""

    def published_weights(self) -> Mapping[str, torch.Tensor]:
        """Tensors to validate and to save in place of the model's own."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values that a resumed run gets back."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None: ...


class _Broadcast:
    def __init__(self, callbacks: Iterable[Any]) -> None:
        self._callbacks = list(callbacks)

    def __getattr__(self, event: str) -> Any:
        handlers = [getattr(each, event) for each in self._callbacks if hasattr(each, event)]
        return lambda *arguments: [handler(*arguments) for handler in handlers]


def broadcast_to(callbacks: Iterable[Any]) -> Callback:
    """One callback that passes each event on to all of these."""
    return cast(Callback, _Broadcast(callbacks))


@contextmanager
def during(callback: Callback, current: Pass) -> Iterator[None]:
    callback.pass_started(current)
    try:
        yield
    finally:
        callback.pass_finished()
