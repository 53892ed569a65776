"""The input of `runner predict` and its like: a video or image files, read one frame at a time."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import Annotated, Literal

import numpy as np

from runner.components.values import at_least
from runner.errors import UserError
from runner.vision.folders import is_image_file, is_stack_or_image
from runner.vision.formats import image_header, open_image_file
from runner.vision.pixels import Pixels
from runner.vision.reader import ImageReader, to_bytes
from runner.vision.video import VideoFile

_DEFAULT_FPS = 24.0
Start = Annotated[int, at_least(0)]
Stride = Annotated[int, at_least(1)]


@dataclass(frozen=True)
class Frame:
    """One frame of a video, or one image.

    Args:
        number: Its position in the input, from 0.
        path: Its file, or None in a video.
        time: In seconds. It is None for an image, unless a frame rate was given.
        pixels: 3×H×W values from 0 to 255.
    """

    number: int
    path: Path | None
    time: float | None
    pixels: np.ndarray


class VideoFrames:
    """The frames of a video. They are uint8, unless a `reader` is given and they have more bits.

    Attributes:
        length: The number of frames.
        size: Their height and width.
        rate: Frames per second.
        pixel_aspect: A pixel's width divided by its height.
        can_seek: Whether `seek` is fast, or has to decode from the start.
        reader: What scales the frames' values.
    """

    def __init__(self, path: Path, reader: ImageReader | None = None) -> None:
        self._video = video = VideoFile(path)
        self.reader, self._keeps_depth = reader or ImageReader(), reader is not None
        self.length, self.size, self.rate = video.length, video.size, video.rate
        self.pixel_aspect, self.can_seek = video.pixel_aspect, video.can_seek

    def frames(self, numbers: range) -> Iterator[Frame]:
        """Yield the frames that have these numbers."""
        for number, pixels in self._video.pixels(numbers, self._keeps_depth):
            yield self._frame(number, pixels)

    def seek(self, numbers: range) -> list[Frame]:
        """Return a few frames from anywhere in the video, starting at the key frame before them."""
        return [*map(self._frame, numbers, self._video.read_pixels(numbers, self._keeps_depth))]

    def _frame(self, number: int, pixels: Pixels) -> Frame:
        rgb = self.reader.to_rgb(pixels, self._video.path)
        return Frame(number, None, pixels.time, rgb.transpose(2, 0, 1))


class ImageFrames:
    """Image files as a sequence of frames.

    Attributes:
        paths: The files.
        length: Their number.
        rate: Frames per second. Unless it is given, it is 24 and the frames have no times.
        reader: What reads the files.
    """

    def __init__(
        self, paths: Sequence[Path], rate: float | None = None, reader: ImageReader | None = None
    ) -> None:
        self.paths, self._given_rate, self.reader = paths, rate, reader or ImageReader()
        self.length, self.rate = len(paths), rate or _DEFAULT_FPS

    def frames(self, numbers: range) -> Iterator[Frame]:
        """Yield the frames that have these numbers."""
        for number in numbers:
            path, time = self.paths[number], self._given_rate and number / self._given_rate
            yield Frame(number, path, time, self.read(path))

    def read(self, path: Path) -> np.ndarray:
        """Read one file as 3×H×W. Override it for other formats or further checks."""
        return to_bytes(self.reader.read(path)).transpose(2, 0, 1)


class StackFrames:
    """The frames of TIFF stacks, animated WebP files or NumPy arrays, one file after another.

    Attributes:
        length: The number of frames in all files.
        size: The height and width of the first file's.
        rate: Frames per second. Unless it is given, it is 24 and only WebP frames have times.
        pixel_aspect: A pixel's width divided by its height.
        can_seek: Whether `seek` is fast.
        reader: What scales the frames' values.
    """

    def __init__(
        self, paths: Sequence[Path], rate: float | None = None, reader: ImageReader | None = None
    ) -> None:
        self._paths, self._given_rate, self.reader = paths, rate, reader or ImageReader()
        headers = [image_header(path) for path in paths]
        self._starts = [0, *accumulate(header.num_frames for header in headers)]
        self.length, self.size, self.rate = self._starts[-1], headers[0].size, rate or _DEFAULT_FPS
        self.pixel_aspect, self.can_seek = headers[0].pixel_aspect, True

    def locate(self, number: int) -> tuple[Path, int]:
        """Return the file that holds a frame, and the frame's number in that file."""
        index = bisect_right(self._starts, number) - 1
        return self._paths[index], number - self._starts[index]

    def frames(self, numbers: range) -> Iterator[Frame]:
        """Yield the frames that have these numbers, decoding one at a time."""
        for path, in_file in groupby(numbers, lambda number: self.locate(number)[0]):
            with open_image_file(path) as file:
                for number in in_file:
                    pixels = file.read(self.locate(number)[1])
                    time = pixels.time if len(self._paths) == 1 else None
                    if self._given_rate:
                        time = number / self._given_rate
                    rgb = self.reader.to_rgb(pixels, path)
                    yield Frame(number, None, time, rgb.transpose(2, 0, 1))

    def seek(self, numbers: range) -> list[Frame]:
        """Return a few frames from anywhere in the stack."""
        return list(self.frames(numbers))


def open_clip(
    path: Path, rate: float | None = None, reader: ImageReader | None = None
) -> VideoFrames | StackFrames:
    """Open one file of many frames: a video, an animation, a TIFF stack or a NumPy array.

    `rate` is for a stack, which has no timestamps.
    """
    if is_stack_or_image(path.name) and path.suffix.lower() not in (".gif", ".png"):
        return StackFrames([path], rate, reader)
    return VideoFrames(path, reader)


def input_kind(inputs: Sequence[Path]) -> Literal["images", "folder", "video"]:
    """Tell what a command's input paths are, or raise `UserError`. A lone GIF is a video."""
    for path in inputs:
        if not path.exists():
            raise UserError(f"{path} does not exist")
        if not (path.is_file() or path.is_dir()):
            raise UserError(f"{path} is neither a file nor a folder")
    others = [path for path in inputs if path.is_dir() or not is_image_file(path.name)]
    if len(inputs) > 1 and others:
        raise UserError(
            f"{others[0]} is not an image; name several images, or one folder or video, and "
            "where to write with --output"
        )
    if len(inputs) == 1 and inputs[0].is_dir():
        return "folder"
    is_gif = len(inputs) == 1 and inputs[0].suffix.lower() == ".gif"
    return "video" if others or is_gif else "images"


def select_frames(length: int, start: int, stop: int | None, stride: int, needed: int = 1) -> range:
    """Apply --start, --stop and --stride. Raise `UserError` if under `needed` frames remain."""
    numbers = range(start, min(stop or length, length), stride)
    if len(numbers) < needed:
        given = {"start": start, "stop": stop, "stride": None if stride == 1 else stride}
        limits = ", ".join(f"{name} {value}" for name, value in given.items() if value)
        wanted = {1: "one frame", 2: "two frames"}.get(needed, f"{needed} frames")
        message = f"this needs at least {wanted}, and has {len(numbers)}"
        raise UserError(f"{message} of {length:,} with {limits}" if limits else message)
    return numbers
