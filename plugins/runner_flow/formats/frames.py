"""Read images in any common format as RGB frames from 0 to 255."""

from pathlib import Path

import numpy as np

from runner import ImageReader, image_header
from runner import write_image as write_image

EXTENSIONS = ("png", "jpg", "jpeg", "ppm", "pgm", "bmp", "tif", "tiff", "webp", "gif", "exr", "dpx")
MAX_PIXELS = 80_000_000


def frame_size(path: str | Path) -> tuple[int, int]:
    """Return the height and width that `read_frame` would give, reading only the header."""
    return image_header(path).size


def read_frame(path: str | Path, reader: ImageReader | None = None) -> np.ndarray:
    """Read an image as 3×H×W float32, turned upright.

    Grey is repeated to three channels, alpha is dropped, and deep files keep their precision.
    A `reader` sets the intensity range and the channel.
    """
    return (reader or ImageReader()).read(path).transpose(2, 0, 1).astype(np.float32, order="C")
