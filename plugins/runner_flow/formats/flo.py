"""Middlebury .flo: "PIEH", width and height as int32, then u and v per pixel as float32."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from runner import UserError, write_whole

_HEADER = struct.Struct("<4sii")
_MAGIC = b"PIEH"
_LONGEST_SIDE = 99_999
_UNKNOWN_ABOVE = 1e9
_UNKNOWN = 1e10


def flow_size(path: str | Path) -> tuple[int, int]:
    """Height and width, from a header that agrees with the file's length."""
    with _opened(path) as (_, height, width):
        return height, width


def read_flow(path: str | Path) -> np.ndarray:
    with _opened(path) as (file, height, width):
        pairs = np.frombuffer(file.read(), "<f4").reshape(height, width, 2)
    flow = pairs.transpose(2, 0, 1).astype(np.float32, order="C")
    flow[:, ~(np.abs(flow) <= _UNKNOWN_ABOVE).all(axis=0)] = np.nan
    return flow


def write_flow(path: str | Path, flow: np.ndarray) -> None:
    if flow.ndim != 3 or len(flow) != 2:
        raise ValueError(f"flow must be 2×H×W, not {flow.shape}")
    marked = np.where(np.isfinite(flow).all(axis=0), flow.astype(np.float32), _UNKNOWN)
    with write_whole(Path(path)) as file:
        file.write(_HEADER.pack(_MAGIC, flow.shape[2], flow.shape[1]))
        file.write(marked.transpose(1, 2, 0).astype("<f4").tobytes())


@contextmanager
def _opened(path: str | Path) -> Iterator[tuple[BinaryIO, int, int]]:
    try:
        with Path(path).open("rb") as file:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size:
                raise UserError(f"{path}: {len(header)} bytes are too short for a .flo file")
            magic, width, height = _HEADER.unpack(header)
            if magic != _MAGIC:
                raise UserError(f"{path}: not a .flo file, which starts with PIEH")
            if not (1 <= width <= _LONGEST_SIDE and 1 <= height <= _LONGEST_SIDE):
                raise UserError(
                    f"{path}: its header claims a size of {height}×{width}, "
                    f"but a side is 1 to {_LONGEST_SIDE:,} pixels"
                )
            needed, present = _HEADER.size + 8 * width * height, os.fstat(file.fileno()).st_size
            if needed != present:
                raise UserError(
                    f"{path}: too {'short' if present < needed else 'long'}: its header claims "
                    f"{height}×{width}, which takes {needed:,} bytes, and it has {present:,}"
                )
            yield file, height, width
    except OSError as error:
        raise UserError(f"{path}: {str(error.strerror).lower()}") from None
