"""What the readers of all image formats have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from runner.errors import UserError
from runner.vision.pixels import Pixels


@dataclass(frozen=True)
class ImageHeader:
    """What is known of an image file without decoding it.

    Args:
        size: The height and width of the upright image.
        num_frames: It is above 1 for a stack or an animation.
        is_deep: Whether a value has more than 8 bits.
        pixel_aspect: A pixel's width divided by its height.
        part: The channels that it holds, if its OME header says that others are in other files.
    """

    size: tuple[int, int]
    num_frames: int = 1
    is_deep: bool = False
    pixel_aspect: float = 1.0
    part: tuple[int, ...] = ()


@dataclass(frozen=True)
class ImageFile:
    """An open image file: its header, and a function that decodes the frame with a given number."""

    header: ImageHeader
    read: Callable[[int], Pixels]


@contextmanager
def reporting_damage(path: str | Path) -> Iterator[None]:
    """Turn a decoder's error into a `UserError`. On damaged files they raise almost any class."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or f"the image is damaged ({error!s:.200})"
        raise UserError(f"{path}: {reason[0].lower()}{reason[1:]}") from None
