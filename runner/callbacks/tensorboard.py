"""Logging to TensorBoard, with the same tag names as flownet2-pytorch."""

import copy
import math
import re
import textwrap
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from runner.callbacks.base import Callback, Pass, Record, RunInfo
from runner.callbacks.logger import bin_edges
from runner.callbacks.records import format_config
from runner.components.text import to_text
from runner.errors import UserError
from runner.samples import Phase
from runner.storage.files import writing_to

_MAX_BINS = 30
_SECONDS_BETWEEN_FLUSHES = 10


class TensorBoard(Callback):
    """Writes curves, histograms, images, the config, hparams and a layout for TensorBoard.

    The events go into train/, validation/, validation2/ and so on.
    """

    def __init__(self) -> None:
        self._logs: dict[str, _EventLog] = {}
        self._epoch_time: tuple[int, float] | None = None
        #: `scalars_logged` follows `logged` with the same values, which are not written again.
        self._record_labels: Collection[str] = ()
        self._charts: dict[str, dict[str, str]] = defaultdict(dict)

    def run_started(self, run: RunInfo) -> None:
        self._run, self._start = run, copy.copy(run)
        phases = [phase for phase in run.phases if phase != Phase.INFERENCE]
        self._hparams = {
            flag: value if isinstance(value, int | float) else to_text(value)
            for flag, value in run.config.items()
        }
        # Log hparams with the validation scores, if any, since the hparams tab shows those.
        self._hparams_phase: str | None = "validation" if "validation" in phases else phases[0]
        first, *_ = [self._log(phase) for phase in phases]
        as_code = textwrap.indent(format_config(run.config), "    ")  # a Markdown code block
        first.add(summary.text("config", as_code), first.first_step)

    def pass_started(self, current: Pass) -> None:
        if current.phase == Phase.TRAINING:
            self._add_epoch_time()

    def logged(self, record: Record) -> None:
        if record.phase == Phase.INFERENCE:
            return
        log, self._record_labels = self._log(record.phase), record.values.keys()
        # All values go into one event, since this may run at every step.
        curves = Summary()
        curves.value.add(tag=_tag("batch logs per second"), simple_value=record.speed)
        for label, value in record.values.items():
            curves.value.add(tag=_tag(f"average batch {label}"), simple_value=value)
        for label, column in record.series.items():
            if all(map(math.isfinite, column)):
                curves.MergeFrom(_histogram(label, column))
        log.add(curves, record.step)
        self._update_layout(record)
        if record.phase == self._hparams_phase:
            self._hparams_phase = None
            # Skip the first part, the column list: TensorBoard would use one run's for all runs.
            # Without that list, it shows the settings of all runs, those that differ first.
            for part in summary.hparams(self._hparams, [])[1:]:
                log.add(part, record.step)

    def scalars_logged(
        self, phase: str, epoch: int, step: int, scalars: Mapping[str, float]
    ) -> None:
        if phase == Phase.INFERENCE:
            return
        curves = Summary()
        for name, value in scalars.items():
            if name not in self._record_labels:
                curves.value.add(tag=_tag(name), simple_value=value)
        self._log(phase).add(curves, step)
        self._record_labels = ()

    def image_logged(self, phase: str, step: int, name: str, image: np.ndarray) -> None:
        if phase != Phase.INFERENCE:
            self._log(phase).add(summary.image(name, image, dataformats="HWC"), step)

    def histogram_logged(self, phase: str, step: int, name: str, values: np.ndarray) -> None:
        if phase != Phase.INFERENCE:
            histogram = summary.histogram(name, values.astype(float), bin_edges(values, _MAX_BINS))
            self._log(phase).add(histogram, step)

    def _update_layout(self, record: Record) -> None:
        """Give each loss and score a chart in the Custom Scalars tab, for all phases together."""
        groups = self._charts[record.phase]
        labels = [label for label in record.values if label not in (*groups, *record.rates, "load")]
        if not labels:
            return
        metrics = [name.rpartition(".")[2] for name in self._run.flags["metrics"]]
        for label in labels:
            is_score = label in metrics or label not in record.series
            groups[label] = "Scores" if is_score else "Losses"
        layout: dict[str, dict[str, Any]] = {"Losses": {}, "Scores": {}}
        for label, group in groups.items():
            layout[group][label] = _chart(f"average batch {label}")
        layout["Speed"] = {
            "samples per second": _chart("samples_per_second"),
            "seconds of waiting for a batch": _chart("average batch load"),
        }
        # TensorBoard joins the layouts of all folders.
        self._log(record.phase).add(summary.custom_scalars(layout), record.step)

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
            folder = self._run.folder / ("train" if phase == Phase.TRAINING else phase)
            self._logs[phase] = _EventLog(folder, self._start.first_new_step(phase))
        return self._logs[phase]


@lru_cache(maxsize=4096)
def _tag(label: str) -> str:
    """Convert a label to a valid TensorBoard tag, as tensorboardX does."""
    return str(summary.scalar(label, 0).value[0].tag)


def _chart(label: str) -> list[Any]:
    return ["Multiline", [f"^{re.escape(_tag(label))}$"]]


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
