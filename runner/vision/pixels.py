"""`Pixels`: an image's values as its file stores them, before they are scaled for a model."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runner.errors import UserError

MAX_PIXELS = 80_000_000
MAX_FRAMES = 2_000_000
#: For each EXIF orientation: whether to flip vertically first, and the anticlockwise quarter turns.
_ORIENTATIONS = {
    2: (True, 2),
    3: (False, 2),
    4: (True, 0),
    5: (True, 3),
    6: (False, 3),
    7: (True, 1),
    8: (False, 1),
}


@dataclass(frozen=True)
class Pixels:
    """An upright image in its file's number type.

    Args:
        values: An H×W×C array, without an alpha channel.
        white: The value of full brightness, or None if the type has no fixed range.
        is_rgb: Whether the first three channels are red, green and blue.
        is_linear: Whether the values are linear light, which needs a display curve.
        time: In seconds, for a frame of an animation that has timestamps.
    """

    values: np.ndarray
    white: float | None
    is_rgb: bool = False
    is_linear: bool = False
    time: float | None = None

    @property
    def type_name(self) -> str:
        """The kind of values, such as "uint16". An intensity range holds for only one kind."""
        if self.is_linear:
            return "linear"
        return "float" if self.values.dtype.kind == "f" else self.values.dtype.name


def white_of(dtype: np.dtype) -> float | None:
    """Return the value of full brightness in a number type, or None if it has no fixed range."""
    return {"bool": 1, "uint8": 255, "uint16": 65535}.get(dtype.name)


def upright(values: np.ndarray, orientation: object) -> np.ndarray:
    """Turn an H×W×C array as an EXIF orientation says. An invalid orientation changes nothing."""
    is_flipped, quarters = _flip_and_turns(orientation)
    return np.rot90(values[::-1] if is_flipped else values, quarters)


def upright_size(height: int, width: int, orientation: object) -> tuple[int, int]:
    """Return the height and width of an image after `upright`."""
    return (width, height) if _flip_and_turns(orientation)[1] % 2 else (height, width)


def _flip_and_turns(orientation: object) -> tuple[bool, int]:
    return next((how for code, how in _ORIENTATIONS.items() if code == orientation), (False, 0))


def check_pixel_count(path: str | Path, height: int, width: int, channels: int = 1) -> None:
    """Raise `UserError` if a header claims an empty image, or one too large to decode."""
    if min(height, width) < 1:
        raise UserError(f"{path}: the image is damaged (its size is {height}×{width})")
    if height * width * max(channels / 4, 1) > MAX_PIXELS:
        raise UserError(f"{path}: the image is over the limit of {MAX_PIXELS:,} pixels")
