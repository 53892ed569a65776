"""Decoders of image files. Each yields `Pixels`, in the file's own number type."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runner.errors import UserError
from runner.vision.formats import dpx, exr, npy, pillow, tiff
from runner.vision.formats.base import ImageFile, ImageHeader, reporting_damage
from runner.vision.pixels import MAX_FRAMES


@contextmanager
def open_image_file(path: str | Path) -> Iterator[ImageFile]:
    """Open an image file by its first bytes. Damage raises `UserError`, also while decoding."""
    with reporting_damage(path):
        with Path(path).open("rb") as file:
            start = file.read(8)
        decoder = next((d for d in (tiff, exr, dpx, npy) if start.startswith(d.MAGIC)), pillow)
        with decoder.open_file(Path(path)) as image:
            if image.header.num_frames > MAX_FRAMES:
                raise UserError(f"{path}: it is over the limit of {MAX_FRAMES:,} frames")
            yield image


def image_header(path: str | Path) -> ImageHeader:
    """Read an image file's size and number of frames, without decoding it."""
    with open_image_file(path) as image:
        return image.header
