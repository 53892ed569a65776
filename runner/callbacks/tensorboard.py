"""TensorBoard events, under flownet2-pytorch's tags."""

import math
import textwrap
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from runner.callbacks.base import Callback, Pass, Record
from runner.callbacks.records import format_config
from runner.components.text import to_text
from runner.config.options import Options
from runner.files import writing_to
from runner.samples import Batch
from runner.task import Task

_FOLDERS = {"training": "train", "validation": "validation"}
_PICTURED_SAMPLES = 4
_SECONDS_BETWEEN_FLUSHES = 10


class TensorBoard(Callback):
    """Curves, histograms, pictures, the config and hparams.

    Args:
        folder: Events go into its train/ and validation/.
        task: Draws the pictures.
        options: Training is pictured as often as it is validated.
        stored_config: The config in plain values.
        phases: What the run does.
        kept_until: The step that a resumed run goes on from; later events are hidden.
    """

    def __init__(
        self,
        folder: Path,
        task: Task,
        options: Options,
        stored_config: Mapping[str, Any],
        phases: tuple[str, ...],
        kept_until: int | None,
    ) -> None:
        self._task = task
        self._options = options
        self._hparams = {
            flag: value if isinstance(value, int | float) else to_text(value)
            for flag, value in stored_config.items()
        }
        self._logs = {
            phase: _EventLog(folder / name, kept_until)
            for phase, name in _FOLDERS.items()
            if phase in phases
        }
        self._awaits_hparams = True
        as_code = textwrap.indent(format_config(stored_config), "    ")  # or Markdown would read it
        next(iter(self._logs.values())).add(summary.text("config", as_code), kept_until or 0)

    def pass_started(self, current: Pass) -> None:
        self._phase = current.phase
        self._seen = 0
        # Positions in the pass. Neighbouring frames look alike, so they are spread over it.
        self._pictured: list[int] = []
        if current.phase == "validation":
            spread = np.linspace(0, current.samples - 1, _PICTURED_SAMPLES).round()
            self._pictured = sorted(set(spread.astype(int).tolist()))
        elif current.phase == "training" and not current.batches_done:
            is_due = (current.epoch - 1) % self._options.validation_frequency == 0
            self._pictured = [0] if is_due or current.step == 0 else []

    def batch_finished(self, step: int, batches: list[Batch], predictions: list[Any]) -> None:
        for batch, prediction in zip(batches, predictions, strict=True):
            for number, position in enumerate(self._pictured):
                if 0 <= (row := position - self._seen) < len(batch):
                    for name, picture in self._task.pictures(prediction, batch, row).items():
                        tag = f"{self._phase} sample {number}/{name}"
                        image = summary.image(tag, picture, dataformats="HWC")
                        self._logs[self._phase].add(image, step)
            self._seen += len(batch)

    def logged(self, record: Record) -> None:
        log = self._logs.get(record.phase)
        if log is None:
            return
        log.add(summary.scalar("batch logs per second", record.speed), record.step)
        tags = []
        for label, value in record.values.items():
            scalar = summary.scalar(f"average batch {label}", value)
            log.add(scalar, record.step)
            tags += [] if label in ("lr", "load") else [scalar.value[0].tag]
        for label, column in record.series.items():
            if all(map(math.isfinite, column)):
                log.add(_histogram(label, column), record.step)
        # Beside the validation scores if there are any, since the hparams tab shows those.
        if self._awaits_hparams and record.phase == list(self._logs)[-1]:
            self._awaits_hparams = False
            for part in summary.hparams(self._hparams, tags):
                log.add(part, record.step)
        if record.phase == "validation":
            log.flush()

    def epoch_finished(self, epoch: int, step: int, seconds: float) -> None:
        self._logs["training"].add(summary.scalar("seconds per epoch", seconds), epoch)
        self._logs["training"].flush()

    def close(self) -> None:
        for log in self._logs.values():
            log.close()


def _histogram(label: str, column: list[float]) -> Any:
    values = np.array(column)
    # Explicit edges, because NumPy cannot divide a range of zero around a large value.
    margin = max(abs(values).max(), 1e-12) * 1e-6
    edges = np.linspace(values.min() - margin, values.max() + margin, min(len(column), 30) + 1)
    return summary.histogram(label, values, edges)


class _EventLog:
    """Writes at once. SummaryWriter's thread dies on a full disk, and training then hangs."""

    def __init__(self, folder: Path, kept_until: int | None) -> None:
        self._folder = folder
        self._flushed = time.monotonic()
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            # Absolute, as tensorboardX takes a path like "s3:x" for a bucket. The suffix keeps a
            # run that starts within the same second from overwriting the file.
            self._writer = EventsWriter(str(folder.absolute() / "events"), f".{time.time_ns()}")
        # From a folder's second start on, TensorBoard drops what it has from that step onwards.
        first_step = 0 if kept_until is None else kept_until + 1
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add(self, content: Any, step: int) -> None:
        self._write(Event(step=step, summary=content))
        if time.monotonic() > self._flushed + _SECONDS_BETWEEN_FLUSHES:
            self.flush()

    def flush(self) -> None:
        self._flushed = time.monotonic()
        with writing_to(self._folder):
            self._writer.flush()

    def close(self) -> None:
        with suppress(OSError):  # whatever ended the run is the error to report
            self._writer.close()

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        with writing_to(self._folder):
            self._writer.write_event(event)
