"""Middlebury .flo: "PIEH", width and height as int32, then u and v per pixel as float32."""

import struct
from pathlib import Path

import numpy as np

from runner import atomic_write
from runner_flow.formats.headers import check_length

MAGIC = b"PIEH"
_HEADER = struct.Struct("<4sii")
_UNKNOWN = 1e10


def size(path: Path) -> tuple[int, int]:
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        raise ValueError(f"{len(header)} bytes are too short for a .flo file")
    magic, width, height = _HEADER.unpack(header)
    if magic != MAGIC:
        raise ValueError(
            "not a .flo file, which starts with PIEH, nor .flo5, .pfm, .npy or KITTI's .png"
        )
    check_length(path, height, width, _HEADER.size, per_pixel=8)
    return height, width


def read(path: Path) -> np.ndarray:
    shape = (*size(path), 2)
    return np.fromfile(path, "<f4", offset=_HEADER.size).reshape(shape)


def write(path: Path, field: np.ndarray) -> None:
    # Interleaving u and v with `stack` is several times as fast as a transposing copy.
    values = np.stack([field[..., 0], field[..., 1]], 2, dtype="<f4")
    values[np.isnan(values)] = _UNKNOWN
    with atomic_write(path) as file:
        file.write(_HEADER.pack(MAGIC, field.shape[1], field.shape[0]))
        file.write(np.ascontiguousarray(values).data)
