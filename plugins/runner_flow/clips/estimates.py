"""Estimate a job's disk use and duration, and format them for people."""

import math
import time
from collections.abc import Iterable

import numpy as np

from runner import notice
from runner_flow.viz.colours import colour_flow

#: The keys are flow formats and kinds of output. The figures for compressed files are upper
#: estimates for real footage.
_BYTES_PER_PIXEL = {
    **{"flo": 8, "npy": 8, "pfm": 12, "flo5": 7.5, "png": 2.0, "none": 2.0},
    **{"npz": 1.0, "jpg": 0.3, "exr": 14, "summary": 0, "vectors": 0},
    **{"pictures": 0.6, "occlusion": 0.1, "warped": 2.0, "video": 0.02, "legend": 0},
    **{"confidence": 4, "confidence_images": 1.0, "confidence_legend": 0},
}
_BYTES_PER_VECTOR = 50
_DISK_BLOCK = 4096
#: The formats that take about 8 bytes or more for a vector, and what a large job is told of them.
BULKY_FORMATS = ("flo", "flo5", "pfm", "npy")
COMPACT_ADVICE = "For less disk: --format npz (within 0.02 px), or jpg (for action recognition)"
#: The first pairs are not timed if they take fewer seconds than this, since warm-up dominates them.
_WARM_UP_SECONDS = 2
#: The time to read, colour, compress and encode a pair, as a multiple of the time to colour it.
_RENDER_TIME_FACTOR = 3


class TimeEstimate:
    """Times a job's first pairs, and announces how long the rest will take.

    Args:
        missing: The number of pairs that the model will run on.
        at_once: How many of them it runs on at a time.
        total: The number of pairs that will be drawn.
    """

    def __init__(self, missing: int, at_once: int, total: int) -> None:
        self._missing, self._total = missing, total
        # A model such as MEMFOF may run a pair early, so it takes two to show the true pace.
        self._group = max(at_once, 2) if missing > 2 else 1
        self._count, self._started, self._is_announced = 0, time.perf_counter(), False

    def add(self, flow: np.ndarray | None) -> None:
        """Count a pair by its new flow, or by None if it was finished earlier."""
        if flow is None and not self._count:
            self._started = time.perf_counter()
        if flow is None or self._is_announced:
            return
        self._count += 1
        remaining = self._missing - self._count
        if self._count % self._group or not remaining:
            return
        seconds = time.perf_counter() - self._started
        is_first = self._count == self._group
        if is_first and seconds < _WARM_UP_SECONDS and remaining > 2 * self._group:
            self._started = time.perf_counter()
            return
        self._is_announced = True
        colour_flow(flow[:, :1])  # The first call builds a table.
        started = time.thread_time()  # The workers are busy meanwhile.
        colour_flow(flow, 1)
        rendering = _RENDER_TIME_FACTOR * (time.thread_time() - started) * self._total
        duration = format_duration(seconds / self._group * remaining + rendering)
        notice(
            f"Time: about {duration} for the rest, judging by the first pairs. "
            "If it is stopped, the same command resumes it"
        )


def bytes_per_pair(
    size: tuple[int, int], kinds: Iterable[str], file_format: str, vector_step: int | None = None
) -> int:
    """Estimate the disk space that one pair's files take."""
    keys = [file_format if kind in ("flow", "backward") else kind for kind in kinds]
    files = sum(math.prod(size) * _BYTES_PER_PIXEL[key] + _DISK_BLOCK / 2 for key in keys)
    rows = math.prod(size) / vector_step**2 if vector_step else 0
    return math.ceil(files + rows * _BYTES_PER_VECTOR)


def format_bytes(count: float) -> str:
    """Format a number of bytes, such as "1.5 GB"."""
    units = ("kB", "MB", "GB", "TB")
    power = min(max(int(math.log10(max(count, 1) * 1.005)) // 3, 1), len(units))
    amount = count / 1000**power
    decimals = 1 if amount < 9.95 else 0
    return f"{amount:,.{decimals}f} {units[power - 1]}"


def format_duration(seconds: float) -> str:
    """Format seconds as "40 s", "12 min" or "1.5 h"."""
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"
