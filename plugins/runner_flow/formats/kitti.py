"""KITTI's 16-bit PNG: red is 64·u + 32768, green is 64·v + 32768, and blue is 1 where valid."""

import struct
from contextlib import suppress
from pathlib import Path

import numpy as np

from runner import atomic_write, warn
from runner_flow.formats.headers import check_size

MAGIC = b"\x89PNG"
_END = b"IEND\xaeB`\x82"
_HEADER = struct.Struct(">12x4sIIBB")
_STEPS_PER_PIXEL, _ZERO, _MAX_VALUE = 64, 2**15, 2**16 - 1
_RGB = 2


def size(path: Path) -> tuple[int, int]:
    with path.open("rb") as file:
        header = file.read(_HEADER.size).ljust(_HEADER.size)
    chunk, width, height, depth, colours = _HEADER.unpack(header)
    if not header.startswith(MAGIC) or chunk != b"IHDR":
        raise ValueError("not a PNG file")
    if (depth, colours) != (16, _RGB):
        raise ValueError("this PNG is an image; KITTI's flow has three channels of 16 bits")
    check_size(height, width)
    return height, width


def is_image_file(path: Path) -> bool:
    """Return whether the file is an ordinary PNG, such as a frame or a mask, and not flow."""
    with suppress(OSError), path.open("rb") as file:
        chunk, _, _, *kind = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        return chunk == b"IHDR" and kind != [16, _RGB]
    return False


def read(path: Path) -> np.ndarray:
    import imagecodecs

    size(path)
    contents, pixels = path.read_bytes(), None
    with suppress(imagecodecs.PngError):
        pixels = imagecodecs.png_decode(contents)
    if pixels is None or _END not in contents:
        raise ValueError("the PNG is truncated or damaged")
    if pixels[..., 0].max() == 1 < pixels[..., 2].max():
        raise ValueError(
            "red and blue are swapped, as OpenCV's order leaves them; u belongs in red"
        )
    field = (pixels[..., :2].astype(np.float32) - _ZERO) / _STEPS_PER_PIXEL
    return np.where(pixels[..., 2:3] > 0, field, np.nan)


def write(path: Path, field: np.ndarray) -> None:
    import imagecodecs

    valid = np.isfinite(field[..., :1])
    steps = np.where(valid, np.rint(field * _STEPS_PER_PIXEL) + _ZERO, 0)
    if steps.min() < 0 or steps.max() > _MAX_VALUE:
        folder = path.absolute().parent  # warn once per folder, not once per file
        warn(f"{folder}: KITTI's PNG holds flow only from -512 to 512; the rest is clamped")
    pixels = np.concatenate([steps.clip(0, _MAX_VALUE), valid], 2).astype(np.uint16, order="C")
    with atomic_write(path) as file:
        file.write(imagecodecs.png_encode(pixels, level=2, filter=imagecodecs.PNG.FILTER.UP))
