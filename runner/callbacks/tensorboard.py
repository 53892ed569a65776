"""Logging to TensorBoard, with the same tag names as flownet2-pytorch."""

import math
import textwrap
import time
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from runner.callbacks.base import Callback, Pass, Record
from runner.callbacks.records import Rewind, format_config
from runner.components.text import to_text
from runner.config.options import Options
from runner.errors import UserError
from runner.samples import Batch, Phase
from runner.storage.files import writing_to
from runner.task import Task

_PREVIEW_COUNT = 4
_MAX_BINS = 30
_SECONDS_BETWEEN_FLUSHES = 10


class TensorBoard(Callback):
    """Writes curves, histograms, preview images, the config and hparams for TensorBoard.

    Args:
        folder: Events go into its train/, validation/, validation2/ and so on.
        task: Draws the preview images.
        options: Its `validation_frequency` also sets how often a training sample is drawn.
        stored_config: The config in plain values.
        phases: The names of the run's training and validation sets.
        rewind: Set if the run is resumed in the same folder.
    """

    def __init__(
        self,
        folder: Path,
        task: Task,
        options: Options,
        stored_config: Mapping[str, Any],
        phases: tuple[str, ...],
        rewind: Rewind | None,
    ) -> None:
        self._folder, self._task, self._options, self._rewind = folder, task, options, rewind
        self._logs: dict[str, _EventLog] = {}
        self._epoch_time: tuple[int, float] | None = None
        self._hparams = {
            flag: value if isinstance(value, int | float) else to_text(value)
            for flag, value in stored_config.items()
        }
        # Log hparams with the validation scores, if any, since the hparams tab shows those.
        self._hparams_phase: str | None = "validation" if "validation" in phases else phases[0]
        first, *_ = [self._log(phase) for phase in phases]
        as_code = textwrap.indent(format_config(stored_config), "    ")  # a Markdown code block
        first.add(summary.text("config", as_code), first.first_step)

    def pass_started(self, current: Pass) -> None:
        self._phase = current.phase
        self._seen = 0
        # The positions of the samples to draw. They are spread out, as neighbours look alike.
        self._previewed: list[int] = []
        if current.phase == Phase.TRAINING:
            self._add_epoch_time()
            is_due = (current.epoch - 1) % self._options.validation_frequency == 0
            if (is_due and not current.batches_done) or not current.step:
                self._previewed = [0]
        elif current.phase != Phase.INFERENCE:
            spread = np.linspace(0, current.samples - 1, _PREVIEW_COUNT).round()
            self._previewed = sorted(set(spread.astype(int).tolist()))

    def batch_finished(self, step: int, batches: list[Batch], predictions: list[Any]) -> None:
        for batch, prediction in zip(batches, predictions, strict=True):
            for number, position in enumerate(self._previewed):
                if 0 <= (row := position - self._seen) < len(batch):
                    for name, pixels in self._task.pictures(prediction, batch, row).items():
                        tag = f"{self._phase} sample {number}/{name}"
                        image = summary.image(tag, pixels, dataformats="HWC")
                        self._log(self._phase).add(image, step)
            self._seen += len(batch)

    def logged(self, record: Record) -> None:
        if record.phase == Phase.INFERENCE:
            return
        log = self._log(record.phase)
        # All values go into one event, since this may run at every step.
        curves = Summary()
        curves.value.add(tag=_tag("batch logs per second"), simple_value=record.speed)
        for label, value in record.values.items():
            curves.value.add(tag=_tag(f"average batch {label}"), simple_value=value)
        for label, column in record.series.items():
            if all(map(math.isfinite, column)):
                curves.MergeFrom(_histogram(label, column))
        log.add(curves, record.step)
        for name, pixels in record.images.items():
            log.add(summary.image(name, pixels, dataformats="HWC"), record.step)
        if record.phase == self._hparams_phase:
            self._hparams_phase = None
            # Skip the first part, the column list: TensorBoard would use one run's for all runs.
            # Without that list, it shows the settings of all runs, those that differ first.
            for part in summary.hparams(self._hparams, [])[1:]:
                log.add(part, record.step)

    def epoch_finished(self, epoch: int, seconds: float) -> None:
        # Write this only after the epoch is saved: a resume rewinds steps, but this axis is epochs.
        self._epoch_time = (epoch, seconds)

    def saving(self) -> None:
        for log in self._logs.values():
            log.flush()

    def close(self) -> None:
        with suppress(UserError):
            self._add_epoch_time()
        for log in self._logs.values():
            log.close()

    def _add_epoch_time(self) -> None:
        if self._epoch_time:
            (epoch, seconds), self._epoch_time = self._epoch_time, None
            self._log("training").add(summary.scalar("seconds per epoch", seconds), epoch)

    def _log(self, phase: str) -> "_EventLog":
        if phase not in self._logs:
            folder = self._folder / ("train" if phase == Phase.TRAINING else phase)
            first_step = self._rewind.first_repeated(phase) if self._rewind else 0
            self._logs[phase] = _EventLog(folder, first_step)
        return self._logs[phase]


@lru_cache(maxsize=4096)
def _tag(label: str) -> str:
    """Convert a label to a valid TensorBoard tag, as tensorboardX does."""
    return str(summary.scalar(label, 0).value[0].tag)


def _histogram(label: str, column: list[float]) -> Any:
    """Build a histogram summary without NumPy, which is slow for the usual single value."""
    low, high, bins = min(column), max(column), min(len(column), _MAX_BINS)
    margin = max(-low, high, 1e-12) * 1e-6  # so that equal values have a range too
    start, width = low - margin, (high - low + 2 * margin) / bins
    # A bin is defined by its right edge, so an empty bin comes first.
    edges, counts = [start + number * width for number in range(bins + 1)], [0] * (bins + 1)
    for value in column:
        counts[bisect_right(edges, value, hi=bins)] += 1
    sums = sum(column), sum(value * value for value in column)
    return summary.histogram_raw(_tag(label), low, high, len(column), *sums, edges, counts)


class _EventLog:
    """Writes a TensorBoard event file synchronously, since SummaryWriter hangs on a full disk."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self.first_step = first_step
        self._folder = folder
        self._flushed = time.monotonic()
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            # Absolute, as tensorboardX takes a path like "s3:x" for a bucket. The suffix keeps a
            # run that starts within the same second from overwriting the file.
            self._writer = EventsWriter(str(folder.absolute() / "events"), f".{time.time_ns()}")
        # On a resume, this START event makes TensorBoard drop its data from `first_step` onwards.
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
        with suppress(OSError):  # do not hide the error that ended the run
            self._writer.close()

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        with writing_to(self._folder):
            self._writer.write_event(event)
