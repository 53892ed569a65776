"""A NumPy array of frames: T×H×W, T×H×W×C or T×C×H×W."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from runner.errors import UserError
from runner.vision.formats.base import ImageFile, ImageHeader
from runner.vision.pixels import Pixels, check_pixel_count, white_of

MAGIC = b"\x93NUMPY"
#: An axis up to this long is one of channels, and not a side of an image.
_MAX_CHANNELS = 4


@contextmanager
def open_file(path: Path) -> Iterator[ImageFile]:
    count, height, width, channels = (frames := _map_frames(path)).shape
    check_pixel_count(path, height, width, channels)

    def read(number: int) -> Pixels:
        # The file is mapped anew, since the parts of a map that were read stay in memory.
        values = np.array(_map_frames(path)[number])
        return Pixels(values, white_of(values.dtype), is_rgb=channels in (3, 4))

    yield ImageFile(ImageHeader((height, width), count, is_deep=frames.itemsize > 1), read)


def _map_frames(path: Path) -> np.ndarray:
    """Map the file to memory as T×H×W×C."""
    array: np.ndarray = np.lib.format.open_memmap(path, "r")  # This never unpickles.
    if array.dtype.kind in "buif" and array.size:
        if array.ndim == 3 and array.shape[2] > _MAX_CHANNELS:
            return array[..., None]
        if array.ndim == 4:
            has_channels_first = array.shape[1] < array.shape[3] > _MAX_CHANNELS
            return array.transpose(0, 2, 3, 1) if has_channels_first else array
    raise UserError(
        f"{path}: it holds {array.dtype} of {array.shape}, but frames are numbers of T×H×W, "
        "T×H×W×C or T×C×H×W"
    )
