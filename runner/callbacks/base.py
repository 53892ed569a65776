"""`Callback`: the events of a run, and the data that they carry."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from runner.compat import renamed
from runner.samples import Batch, Phase


@dataclass
class RunInfo:
    """What callbacks know about their run. The fields from `stage` on change with each stage.

    Args:
        config: The settings in plain values, as config.yaml has them.
        folder: The folder of the run's logs.
        rank: The number of this process under torchrun, and otherwise 0.
        world_size: The number of processes.
        devices: The devices of this process.
        is_resumed: Whether the run continues the logs that are in `folder`.
        validates_first: Whether it starts with a validation at `step`.
        sweep: For a trial, a name that only the trials of its sweep share.
        stage: The number of the current stage, from 1.
        model: The bare model. Each stage builds a new one.
        flags: The value of every flag in this stage.
        phases: The names of its datasets, such as "training" and "validation2".
        epoch: The last epoch that was trained before this stage, or before the resume.
        step: The number of training steps until then.
        scores: The contents of result.json at that time.
    """

    config: Mapping[str, Any]
    folder: Path
    rank: int = 0
    world_size: int = 1
    devices: tuple[torch.device, ...] = ()
    is_resumed: bool = False
    validates_first: bool = False
    sweep: str | None = None
    stage: int = 1
    model: torch.nn.Module = field(default_factory=torch.nn.Identity, repr=False)
    flags: Mapping[str, Any] = field(default_factory=dict, repr=False)
    phases: tuple[str, ...] = ()
    epoch: int = 0
    step: int = 0
    scores: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def is_main_process(self) -> bool:
        """Whether this is the process that should write files."""
        return self.rank == 0

    def first_new_step(self, phase: str) -> int:
        """Return the first step that will be logged. A killed run's later logs are outdated."""
        if not self.is_resumed:
            return 0
        return self.step if self.validates_first and phase != Phase.TRAINING else self.step + 1


@dataclass(frozen=True)
class Pass:
    """One pass over a dataset: a training epoch, a validation or an inference.

    Args:
        phase: "training", "validation", "validation2" and so on, or "inference".
        epoch: The epoch that is being trained, or that was trained last.
        last_epoch: The epoch at which the run will end.
        step: The number of training steps before the pass.
        samples: The number of samples for this process, or 0 for a stream of unknown length.
        batches: The number of batches in the pass, or 0 likewise. If the stage ends within the
            epoch, they count only up to there.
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
        seconds: The time that it covers.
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
    seconds: float = 0.0


class Callback:
    """Receives a run's events, in every process. Your class needs only the methods that it uses.

    One object serves all stages of a run, unless a stage changes its flags.
    """

    def run_started(self, run: RunInfo) -> None:
        """Called once before any other event, but after `load_state_dict`. You may keep `run`."""

    def stage_started(self, run: RunInfo) -> None:
        """Called at the start of each stage, including the first. `run.model` is new then."""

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

    def scalars_logged(
        self, phase: str, epoch: int, step: int, scalars: Mapping[str, float]
    ) -> None:
        """Called with each row of metrics.jsonl: a record's values, and those of `runner.log`."""

    def image_logged(self, phase: str, step: int, name: str, image: np.ndarray) -> None:
        """Called in the main process with each H×W×3 uint8 preview, metric's or logged image."""

    def histogram_logged(self, phase: str, step: int, name: str, values: np.ndarray) -> None:
        """Called in the main process with the finite values of each logged histogram."""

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
        """Called once at the end, even if the run has failed or has never started."""


class _CallbackList:
    def __init__(self, callbacks: Iterable[Any]) -> None:
        self._callbacks = list(callbacks)

    def __getattr__(self, event: str) -> Any:
        handlers = [*filter(callable, (getattr(each, event, None) for each in self._callbacks))]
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
