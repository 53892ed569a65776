"""`runner.log`: scalars, images and histograms from any code, on their way to the callbacks."""

import math
import numbers
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from runner.callbacks.base import Callback, Pass, Record, RunInfo
from runner.console import warn
from runner.errors import UserError
from runner.runtime.distributed import World
from runner.runtime.host_copy import HostCopy
from runner.samples import Batch, Phase
from runner.vision.images import as_rgb

Kind = Literal["scalar", "image", "histogram"]
#: The columns of metrics.jsonl that are the engine's, besides the losses and scores.
_RESERVED = ("phase", "epoch", "step", "grad_norm", "loss_scale", "samples_per_second")
_MAX_NAMES, _MAX_LABELS = 10_000, 64

# A global, and no ContextVar, since DataParallel's threads must see it.
_logger: "Logger | None" = None
_prefix = ""


def log(name: str, value: Any, kind: Kind | None = None) -> None:
    """Log a value from a model, a loss, a strategy or a callback. Outside a run it does nothing.

    Scalars are averaged over all calls and processes since the last log, and never make a GPU
    wait. Of an image or a histogram, the main process keeps the first in each validation, and in
    every `--log_image_frequency` training steps.

    Args:
        name: Its name in metrics.jsonl, TensorBoard and the trackers.
        value: A number, a tensor, an array or a Pillow image.
        kind: By default a single number is a scalar. A Pillow image is an image, and so is an
            array of 1 or 3 channels (C×H×W or H×W×C) or a bool or uint8 mask (H×W). Anything else
            is a histogram. `kind="image"` also takes any H×W, and the first of a batch.
    """
    if _logger is None:
        return
    if torch.compiler.is_compiling() and not isinstance(value, Image.Image):
        _log_in_graph(_never_read, name, torch.as_tensor(value).detach(), kind or "")
    else:
        _logger.add(_prefix + name, value, kind)


# As an operator, the call stays in a compiled graph without splitting it. It claims to change a
# tensor, or else the compiler would drop it as dead code.
_never_read = torch.zeros(())


@torch.library.custom_op("runner::log", mutates_args=("never_read",))
def _log_in_graph(never_read: torch.Tensor, name: str, value: torch.Tensor, kind: str) -> None:
    if _logger is not None:
        _logger.add(_prefix + name, value, kind or None)


def log_statistic(name: str, value: float | torch.Tensor) -> None:
    """Log one of the engine's own scalars. A loss or a score of that name replaces it."""
    if _logger is not None:
        _logger.collected.statistics.setdefault(name, []).append(value)


@contextmanager
def log_prefix(prefix: str) -> Iterator[None]:
    """Put a prefix before the names that the block logs, as for a teacher of the same class."""
    global _prefix
    before, _prefix = _prefix, prefix
    try:
        yield
    finally:
        _prefix = before


@contextmanager
def not_logging() -> Iterator[None]:
    """Make `log` do nothing in the block."""
    global _logger
    before, _logger = _logger, None
    try:
        yield
    finally:
        _logger = before


@dataclass
class Collected:
    """What has been logged since the last flush.

    Args:
        scalars: The phase, name and value of each call of `log`.
        statistics: The engine's own scalars, by name.
        arrays: The kind and the value of images and histograms, by phase and name.
    """

    scalars: list[tuple[str, str, Any]] = field(default_factory=list)
    statistics: dict[str, list[Any]] = field(default_factory=dict)
    arrays: dict[tuple[str, str], tuple[str, Any]] = field(default_factory=dict)


class Logger:
    """Passes a stage's events on to the callbacks, each followed by what `log` has collected."""

    def __init__(
        self, callbacks: Callback, run: RunInfo, world: World, image_frequency: int
    ) -> None:
        self._callbacks, self._world = callbacks, world
        self._image_frequency = image_frequency
        self._main_phase = self._phase = run.phases[0]
        self._scored_phase = next((p for p in run.phases if p != Phase.TRAINING), self._phase)
        self._epoch, self._step, self._pid = run.epoch, run.step, os.getpid()
        self._kinds: dict[str, str] = {}
        self.collected = Collected()
        #: The last period in which each image or histogram was kept, by phase and name.
        self._periods: dict[tuple[str, str], int] = {}

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Make `runner.log` add to this logger in the block."""
        global _logger
        before, _logger = _logger, self
        try:
            yield
            self.flush()
        finally:
            _logger = before

    def add(self, name: str, value: Any, kind: str | None) -> None:
        if os.getpid() != self._pid:
            return warn("runner.log has no effect in a data worker")
        value = _as_tensor(name, value)
        if not value.numel():
            return
        kind = self._kind_of(name, value, kind)
        if kind == "scalar" and value.numel() > 1:  # It may depend on the data, so no error.
            return warn(
                f"runner.log({name!r}): it is a scalar, so values of several numbers are left "
                'out; take their mean, or give kind="histogram"'
            )
        if kind == "scalar":  # a copy, since the original may be changed in place
            self.collected.scalars.append((self._phase, name, value.reshape(()).clone()))
            return
        period = self._step  # so each validation has a period of its own
        if self._phase == Phase.TRAINING:
            period = (self._step + 1) // self._image_frequency
        key = self._phase, name
        if self._world.is_main_process and self._periods.get(key) != period:
            self._periods[key] = period
            array = _to_image(name, value) if kind == "image" else value.clone()
            self.collected.arrays[key] = kind, array

    def set_aside(self) -> HostCopy[Collected]:
        """Take out what has been collected, for `logged_late`, and start copying it to the host."""
        collected, self.collected = self.collected, Collected()
        return HostCopy(collected)

    def logged_late(self, record: Record, earlier: HostCopy[Collected]) -> None:
        """Send `logged` with the values that were set aside. Newer ones stay for the next log."""
        newer, self.collected = self.collected, earlier.wait()
        try:
            self.logged(record)
        finally:
            self.collected = newer

    def _kind_of(self, name: str, value: torch.Tensor, kind: str | None) -> str:
        """Choose a value's kind. A name keeps its first one, even if a batch has another size."""
        if kind not in (None, "scalar", "image", "histogram"):
            raise UserError(f"runner.log({name!r}): kind is scalar, image or histogram, not {kind}")
        if name not in self._kinds and len(self._kinds) >= _MAX_NAMES:
            raise UserError(f"runner.log({name!r}): over the limit of {_MAX_NAMES:,} names")
        known = self._kinds.setdefault(name, kind or _guess_kind(value))
        if kind not in (None, known):
            raise UserError(f"runner.log({name!r}): this name is a {known} already")
        return known

    # The events. Those that are not here go to the callbacks unchanged.

    def __getattr__(self, event: str) -> Any:
        return getattr(self._callbacks, event)

    def pass_started(self, current: Pass) -> None:
        self._phase, self._epoch, self._step = current.phase, current.epoch, current.step
        self._callbacks.pass_started(current)

    def batch_finished(self, step: int, batches: list[Batch], predictions: list[Any]) -> None:
        self._callbacks.batch_finished(step, batches, predictions)
        self._step = step
        self._send_arrays()

    def logged(self, record: Record) -> None:
        self._callbacks.logged(record)
        if self._world.is_main_process:
            for name, image in record.images.items():
                self._callbacks.image_logged(record.phase, record.step, name, image)
        self.flush(record)
        self._phase = self._main_phase

    def epoch_finished(self, epoch: int, seconds: float) -> None:
        self._callbacks.epoch_finished(epoch, seconds)
        self.flush()

    def scored(self, result: Mapping[str, Any]) -> None:
        self._phase = self._scored_phase
        self._callbacks.scored(result)
        self.flush()
        self._phase = self._main_phase

    def flush(self, record: Record | None = None) -> None:
        """Send what has been collected, with a record's values. All processes call it together."""
        self._send_arrays()
        rows: dict[str, dict[str, float]] = defaultdict(dict)
        own = {**record.values} if record else {}
        if record:
            rows[record.phase] |= own
        for (phase, name), mean in self._take_means().items():
            if name in _RESERVED or name in own:
                warn(f"runner.log({name!r}): the run logs that name itself, so it is logged/{name}")
                name = f"logged/{name}"
            rows[phase][name] = mean
        if record:
            for name, mean in self._take_statistics(record).items():
                rows[record.phase].setdefault(name, mean)
        for phase, scalars in rows.items():
            self._callbacks.scalars_logged(phase, self._epoch, self._step, scalars)

    def _take_means(self) -> dict[tuple[str, str], float]:
        columns = defaultdict(list)
        for phase, name, value in self.collected.scalars:
            columns[phase, name].append(value)
        self.collected.scalars = []
        own = {key: (sum(_to_floats(column)), len(column)) for key, column in columns.items()}
        totals: dict[tuple[str, str], tuple[float, int]] = {}
        for sums in self._world.gather(own):  # A process may lack some of the names.
            for key, (total, count) in sums.items():
                before = totals.get(key, (0, 0))
                totals[key] = before[0] + total, before[1] + count
        return {key: total / count for key, (total, count) in totals.items()}

    def _take_statistics(self, record: Record) -> dict[str, float]:
        """Average the engine's scalars, which are equal in all processes. Overflows are skipped."""
        means = {}
        for name, column in self.collected.statistics.items():
            if finite := [value for value in _to_floats(column) if math.isfinite(value)]:
                means[name] = sum(finite) / len(finite)
        self.collected.statistics.clear()
        return means | {"samples_per_second": record.samples / max(record.seconds, 1e-9)}

    def _send_arrays(self) -> None:
        arrays, self.collected.arrays = self.collected.arrays, {}
        for (phase, name), (kind, value) in arrays.items():
            if kind == "image":
                self._callbacks.image_logged(phase, self._step, name, value.cpu().numpy())
                continue
            values = value.cpu().float().flatten().numpy()
            if not (is_finite := np.isfinite(values)).all():
                warn(f"the histogram {name} leaves out values that are not finite")
            if is_finite.any():
                self._callbacks.histogram_logged(phase, self._step, name, values[is_finite])


def _as_tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, numbers.Real):
        return torch.from_numpy(np.array(value, np.float64))
    if isinstance(value, Image.Image):
        value = as_rgb(value)
    try:
        return torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        raise UserError(
            f"runner.log({name!r}): give a number, a tensor, an array or a Pillow image, not a "
            f"{type(value).__name__}"
        ) from None


def _guess_kind(value: torch.Tensor) -> str:
    if value.numel() == 1:
        return "scalar"
    has_channels = value.ndim == 3 and bool({value.shape[0], value.shape[2]} & {1, 3})
    is_mask = value.ndim == 2 and value.dtype in (torch.bool, torch.uint8)
    return "image" if has_channels or is_mask or _is_rgba(value) else "histogram"


def _is_rgba(value: torch.Tensor) -> bool:
    return value.dtype == torch.uint8 and value.shape[2:] == (4,) and len(value) not in (1, 3)


def _to_image(name: str, value: torch.Tensor) -> torch.Tensor:
    """Convert to H×W×3 uint8. Numbers that do not lie between 0 and 1 are stretched to fit."""
    image = value[0] if value.ndim == 4 else value
    if image.ndim == 2:  # As bytes, a mask of a few classes would be black.
        is_labels = image.dtype == torch.uint8 and int(image.max()) < _MAX_LABELS
        image = (image.float() if is_labels else image)[..., None]
    elif _is_rgba(image):
        image = image[..., :3]
    elif image.ndim == 3 and image.shape[0] in (1, 3) and image.shape[2] != 3:
        image = image.permute(1, 2, 0)
    if image.ndim != 3 or image.shape[2] not in (1, 3):
        raise UserError(
            f"runner.log({name!r}): an image has 1 or 3 channels, and this is {tuple(value.shape)}"
        )
    if image.dtype != torch.uint8:
        image = image.float().nan_to_num(0, 0, 0)
        low, high = image.min(), image.max()
        stretched = ((image - low) / (high - low)).nan_to_num(0.5)  # A constant is grey.
        image = (255 * torch.where((low >= 0) & (high <= 1), image, stretched)).round().byte()
    return image.expand(-1, -1, 3).clone(memory_format=torch.contiguous_format)


def _to_floats(column: list[Any]) -> list[float]:
    """Read numbers and tensors, with one transfer from each device."""
    by_device = defaultdict(list)
    for value in column:
        by_device[value.device if torch.is_tensor(value) else None].append(value)
    floats = by_device.pop(None, [])
    for tensors in by_device.values():
        floats += torch.stack(tensors).tolist()
    return floats


def bin_edges(values: np.ndarray, bins: int) -> np.ndarray:
    """Return a histogram's edges. They have a margin, so that equal values have a range too."""
    low, high = float(values.min()), float(values.max())
    margin = max(-low, high, 1e-12) * 1e-6
    return np.linspace(low - margin, high + margin, bins + 1)
