"""PFM: a text header, then float32 triples (u, v, unused) from the bottom row up."""

import re
from pathlib import Path

import numpy as np

from runner import atomic_write
from runner_flow.formats.headers import check_length

MAGIC = (b"PF", b"Pf")
# The header ends at the newline after the scale, because the first data byte may be whitespace.
_HEADER = re.compile(
    rb"PF\s+(\d{1,12})\s+(\d{1,12})\s+([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)[ \t]*\r?\n"
)


def size(path: Path) -> tuple[int, int]:
    return _header(path)[:2]


def read(path: Path) -> np.ndarray:
    height, width, length, dtype = _header(path)
    return np.fromfile(path, dtype, offset=length).reshape(height, width, 3)[::-1, :, :2]


def write(path: Path, field: np.ndarray) -> None:
    with atomic_write(path) as file:
        file.write(f"PF\n{field.shape[1]} {field.shape[0]}\n-1.0\n".encode())
        file.write(np.pad(field[::-1], ((0, 0), (0, 0), (0, 1))).astype("<f4").tobytes())


def _header(path: Path) -> tuple[int, int, int, str]:
    """Return the height, the width, the header's length in bytes, and the dtype."""
    with path.open("rb") as file:
        start = file.read(256)
    if start.startswith(b"Pf"):
        raise ValueError("this PFM has one channel, as a disparity map does; flow has three")
    header = _HEADER.match(start)
    if not header or not float(header[3]):
        raise ValueError("not a PFM file, which starts with PF, width, height and a scale")
    height, width = int(header[2]), int(header[1])
    check_length(path, height, width, header.end(), per_pixel=12)
    return height, width, header.end(), "<f4" if float(header[3]) < 0 else ">f4"
