"""Motion vectors in OpenEXR, as Nuke names them: forward.u, forward.v, backward.u and backward.v.

They are in pixels, and v points up. A frame's backward vectors lead to the frame before it.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from runner import UserError, atomic_write, format_names, image_header, import_extra, read_exr

MAGIC = b"v/1\x01"
_FORWARD = ("forward.u", "forward.v")


def size(path: Path) -> tuple[int, int]:
    return image_header(path).size


def is_image_file(path: Path) -> bool:
    """Return whether the file is a sound EXR without motion vectors, such as a frame."""
    try:
        return not {*_FORWARD} <= read_exr(path).keys()
    except UserError:
        return False


def read(path: Path) -> np.ndarray:
    channels = read_exr(path)
    if not {*_FORWARD} <= channels.keys():
        raise ValueError(f"it has no forward.u and forward.v, only {format_names([*channels])}")
    u, v = (channels[name].astype(np.float32) for name in _FORWARD)
    return np.stack([u, -v], 2)


def write(path: Path, field: np.ndarray) -> None:
    write_vectors(path, {"forward": field.transpose(2, 0, 1)})


def write_vectors(path: Path, flows: Mapping[str, np.ndarray], pixel_aspect: float = 1.0) -> None:
    """Write 2×H×W flows, whose v points down, under the names of their layers."""
    channels: dict[str, np.ndarray] = {}
    for layer, (u, v) in flows.items():
        channels |= {f"{layer}.u": u, f"{layer}.v": -v}
    write_channels(path, channels, pixel_aspect)


def write_channels(path: Path, channels: Mapping[str, np.ndarray], pixel_aspect: float) -> None:
    """Write H×W arrays as an EXR's channels, in 32 bits and without loss."""
    library = import_extra("OpenEXR", "exr")
    header = {"compression": library.ZIP_COMPRESSION, "pixelAspectRatio": float(pixel_aspect)}
    planes = {name: np.ascontiguousarray(values, np.float32) for name, values in channels.items()}
    with atomic_write(path) as file:
        library.File(header, planes).write(file)
