"""What a job will take of the disk, and amounts as people say them."""

import math
from collections.abc import Iterable

#: By format or kind of picture. Those that are compressed are on the high side of real footage.
_BYTES_PER_PIXEL = {
    **{"flo": 8, "npy": 8, "pfm": 12, "flo5": 7.5, "png": 2.0, "none": 2.0},
    **{"pictures": 0.6, "occlusion": 0.1, "warped": 2.0, "video": 0.02, "legend": 0},
}
_BLOCK = 4096


def bytes_per_pair(size: tuple[int, int], kinds: Iterable[str], file_format: str) -> int:
    keys = [file_format if kind in ("flow", "backward") else kind for kind in kinds]
    return sum(math.ceil(math.prod(size) * _BYTES_PER_PIXEL[key] + _BLOCK / 2) for key in keys)


def as_bytes(count: float) -> str:
    units = ("kB", "MB", "GB", "TB")
    power = min(max(int(math.log10(max(count, 1) * 1.005)) // 3, 1), len(units))
    amount = count / 1000**power
    return f"{amount:,.{int(amount < 9.95)}f} {units[power - 1]}"


def as_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"
