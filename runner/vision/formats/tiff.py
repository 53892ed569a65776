"""TIFF images and stacks, including ImageJ's and OME's, which tifffile decodes."""

import io
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from runner.console import warn
from runner.errors import UserError
from runner.vision.formats.base import ImageFile, ImageHeader
from runner.vision.formats.pillow import pixels_of
from runner.vision.pixels import MAX_FRAMES, Pixels, check_pixel_count, upright, upright_size

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
#: Values of the tags PhotometricInterpretation, Compression and ExtraSamples.
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_OLD_JPEG = 6
_ALPHA = (1, 2)


@dataclass(frozen=True)
class _Frame:
    """Where one frame is: tifffile's series, and the index of each channel's page in it."""

    series: Any
    pages: list[int]
    #: The numbers of these channels, if the others are in other files.
    part: tuple[int, ...] = ()


class _Stream(io.BufferedReader):
    """A file that looks like a stream, so that tifffile opens no others from its OME header."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation


@contextmanager
def open_file(path: Path) -> Iterator[ImageFile]:
    import tifffile

    with (
        _warning_of_damage(path),
        _Stream(io.FileIO(path)) as stream,
        tifffile.TiffFile(stream, name=path.name) as file,
    ):
        first = file.series[0].keyframe
        frames = [
            frame for series in _stacked_series(file, path) for frame in _frames(series, path)
        ]
        channels = first.samplesperpixel * len(frames[0].pages)
        check_pixel_count(path, first.imagelength, first.imagewidth * first.imagedepth, channels)
        size = upright_size(first.imagelength, first.imagewidth, _orientation(first))
        header = ImageHeader(size, len(frames), first.bitspersample > 8, part=frames[0].part)
        yield ImageFile(header, lambda number: _read(frames[number], path))


@contextmanager
def _warning_of_damage(path: Path) -> Iterator[None]:
    """Replace tifffile's log messages with one warning, if a stack's later pages are lost."""

    def intercept(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR and "TiffTag" not in record.getMessage():
            errors.append(record)
        return False

    errors: list[logging.LogRecord] = []
    logger = logging.getLogger("tifffile")
    logger.addFilter(intercept)
    try:
        yield
    finally:
        logger.removeFilter(intercept)
    if errors:
        warn(f"{path} is damaged; pages that cannot be found are left out")


def _stacked_series(file: Any, path: Path) -> list[Any]:
    """Choose the series that make up the stack. Pages of another size are thumbnails or labels."""
    first = file.series[0].keyframe
    alike = [each for each in file.series if each.keyframe.shaped == first.shaped]
    if file.series[0].kind == "ome" and len(alike) > 1:
        warn(f"{path} holds {len(alike)} recordings, such as stage positions; the first is used")
        return alike[:1]
    if file.is_ome and file.series[0].kind == "generic" and len(file.pages) > 1:
        warn(f"{path} has no usable OME header, so any channels or slices are taken for times")
    return alike  # A stack that was saved page by page has a series for each.


def _frames(series: Any, path: Path) -> list[_Frame]:
    """Group a series' pages into frames, by its axes."""
    count = series.size // series.keyframe.size
    if count > MAX_FRAMES:
        raise UserError(f"{path}: it is over the limit of {MAX_FRAMES:,} pages")
    axes, shape = "", list[int]()
    for axis, length in zip(series.axes, series.shape, strict=True):
        if math.prod(shape) < count and length > 1:
            axes, shape = axes + axis, [*shape, length]
    if len(axes.replace("C", "")) > 1:
        lengths = "×".join(f"{length} ({axis})" for axis, length in zip(axes, shape, strict=True))
        raise UserError(
            f"{path}: it has {lengths} pages, so their order in time is ambiguous; save one slice "
            "or a projection"
        )
    pages = np.arange(count).reshape(shape)
    by_frame = np.moveaxis(pages, axes.index("C"), -1) if "C" in axes else pages[..., None]
    rows = by_frame.reshape(-1, by_frame.shape[-1]).tolist()
    if series.kind != "ome":
        return [_Frame(series, row) for row in rows]
    frames = []
    for row in rows:  # Some of its pages may be in other files.
        here = {c: n for c, n in enumerate(row) if n < len(series) and series[n] is not None}
        if here:
            frames.append(
                _Frame(series, [*here.values()], (*here,) if len(here) < len(row) else ())
            )
    return frames


def _read(frame: _Frame, path: Path) -> Pixels:
    key = frame.series.keyframe
    is_plain = key.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) and key.bitspersample >= 8
    if len(frame.pages) == 1 and (not is_plain or key.compression == _OLD_JPEG):
        return _read_with_pillow(frame, path)
    if key.imagedepth > 1 or key.dtype is None or key.dtype.kind not in "uif":
        raise UserError(f"{path}: its pages are volumes, or their values are not real numbers")
    values = np.concatenate([_read_page(frame.series, number) for number in frame.pages], 2)
    has_fixed_range = values.dtype.kind == "u" and key.bitspersample <= 16
    white = 2**key.bitspersample - 1 if has_fixed_range else None
    if key.photometric == _WHITE_IS_ZERO:
        values = white - values if white else -values.astype(np.float64)
    return Pixels(upright(values, _orientation(key)), white, is_rgb=key.photometric == _RGB)


def _read_page(series: Any, number: int) -> np.ndarray:
    """Decode one page to H×W×C, without its alpha channels."""
    key = series.keyframe
    if series.is_truncated:  # Over 4 GB, ImageJ describes only the first page, and the rest follow.
        offset, file = series.dataoffset + number * key.nbytes, series.parent
        values = file.filehandle.read_array(file.byteorder + key.dtype.char, key.size, offset)
    else:
        page = series[number]
        if sum(page.databytecounts) == 0:
            raise ValueError("it has no pixel data")
        values = page.asarray(maxworkers=1)
    planes, _, height, width, interleaved = key.shaped
    values = values.reshape(planes, height, width, interleaved).transpose(1, 2, 0, 3)
    values = values.reshape(height, width, -1)
    first_extra = values.shape[2] - len(key.extrasamples)
    alphas = [first_extra + n for n, kind in enumerate(key.extrasamples) if kind in _ALPHA]
    return np.delete(values, alphas, 2) if alphas else values


def _read_with_pillow(frame: _Frame, path: Path) -> Pixels:
    """Decode a page whose colours need converting: a palette, CMYK, YCbCr or single bits."""
    # Given a path, Pillow would map the file to memory, and scramble a turned image.
    with path.open("rb") as file, Image.open(file, formats=["TIFF"]) as image:
        image.seek(frame.series[frame.pages[0]].index)
        return pixels_of(image)


def _orientation(page: Any) -> object:
    return page.tags.valueof(ExifTags.Base.Orientation)
