"""Convert a path, an array, a tensor or a Pillow image to a frame."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from runner import ImageReader, UserError

_CHANNELS = (1, 3, 4)
_WHITE_OF_TYPE = {"uint8": 255, "uint16": 65535, "bool": 1}
#: Resampling and sharpening leave values a little outside of their range.
_OVERSHOOT = 0.25


def as_frame_pair(
    first: Any, second: Any, white: float | None = None, reader: ImageReader | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Convert two frames with `as_frames`."""
    one, other = as_frames([first, second], white, reader)
    return one, other


def as_frames(
    given: Sequence[Any], white: float | None = None, reader: ImageReader | None = None
) -> list[np.ndarray]:
    """Convert paths, arrays, tensors or Pillow images to 3×H×W float32 RGB from 0 to 255.

    Args:
        given: Frames of one size. If their intensity range is measured, they share it.
        white: The value of full brightness in arrays, such as 1.0. By default it follows the dtype.
        reader: Reads the files. If it has a range or a channel and `white` is None, arrays too.
    """
    reader = reader or ImageReader()
    sources = [_as_source(each) for each in given]
    if white is not None or reader == ImageReader():
        frames = {n: _scale(s, white) for n, s in enumerate(sources) if isinstance(s, np.ndarray)}
    else:
        frames = {}
    reader = reader.fit([source for n, source in enumerate(sources) if n not in frames])
    rgb = [frames[n] if n in frames else reader.read(source) for n, source in enumerate(sources)]
    if len({frame.shape for frame in rgb}) > 1:
        sizes = " and ".join(dict.fromkeys(f"{len(frame)}×{frame.shape[1]}" for frame in rgb))
        raise UserError(f"the frames' sizes differ: {sizes} (height×width)")
    return [frame.transpose(2, 0, 1).astype(np.float32, order="C") for frame in rgb]


def _as_source(given: Any) -> Any:
    """Return a frame as a path, an 8-bit Pillow image or an H×W×C array."""
    if isinstance(given, str | os.PathLike):
        return given
    if isinstance(given, Image.Image):
        if not given.mode.startswith(("I", "F")):
            return given
        given = np.asarray(ImageOps.exif_transpose(given))
    if isinstance(given, torch.Tensor):
        given = (given.float() if given.is_floating_point() else given).numpy(force=True)
    if not isinstance(given, np.ndarray) or given.dtype.kind not in "buif":
        raise UserError(f"a frame is a path, an array or a tensor, not {type(given).__name__}")
    return _channels_first(given).transpose(1, 2, 0)


def _scale(planes: np.ndarray, white: float | None) -> np.ndarray:
    """Scale an array's values to the range from 0 to 255, and check that they fit it."""
    white = _infer_white(planes) if white is None else white
    if planes.dtype == np.uint8 and white == 255:
        return planes
    frame = planes.astype(np.float32)
    frame /= np.float32(white / 255)
    if not -255 * _OVERSHOOT <= frame.min() <= frame.max() <= 255 * (1 + _OVERSHOOT):
        raise UserError(
            f"a frame runs from {planes.min():.4g} to {planes.max():.4g}, not from 0 to {white:g}; "
            "undo any normalisation, or give the value of full brightness as `white`"
        )
    return frame


def _channels_first(array: np.ndarray) -> np.ndarray:
    """Convert an H×W, H×W×C or C×H×W image to 3×H×W. Grey is repeated, and alpha is dropped."""
    shape = array.shape
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    if array.ndim == 2 and array.size:
        return np.stack([array] * 3)
    fits = [side in _CHANNELS for side in array.shape[::2]]
    if array.ndim != 3 or not array.size or not any(fits):
        raise UserError(f"a frame is H×W×3, 3×H×W or H×W, not {shape}")
    if all(fits):
        raise UserError(f"a frame of {shape} may have its colours first or last; it is too small")
    planes = array if fits[0] else array.transpose(2, 0, 1)
    return planes[[0, 0, 0]] if len(planes) == 1 else planes[:3]


def _infer_white(planes: np.ndarray) -> float:
    """Infer the value of full brightness from the dtype, or raise UserError if that is unclear."""
    if planes.dtype.name in _WHITE_OF_TYPE:
        return _WHITE_OF_TYPE[planes.dtype.name]
    if planes.dtype.kind == "f" and planes.any() and np.abs(planes).max() <= 4:
        raise UserError(
            f"a frame of floats reaches only {planes.max():.3g}; pass white=1 if its colours run "
            "from 0 to 1, or white=255 if it is that dark"
        )
    return 255
