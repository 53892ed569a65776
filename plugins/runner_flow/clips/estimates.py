"""Estimate a job's disk use, and format sizes and durations for people."""

import math
from collections.abc import Iterable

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
