"""The input of `runner predict` and its like: a video or image files, read one frame at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np

from runner.components.values import at_least
from runner.errors import UserError
from runner.vision.folders import is_image_file
from runner.vision.images import read_image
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
    """The frames of a video.

    Attributes:
        length: The number of frames.
        size: Their height and width.
        rate: Frames per second.
    """

    def __init__(self, path: Path) -> None:
        self._video = VideoFile(path)
        self.length, self.size, self.rate = self._video.length, self._video.size, self._video.rate

    def frames(self, numbers: range) -> Iterator[Frame]:
        """Yield the frames that have these numbers."""
        for number, time, pixels in self._video.frames(numbers):
            yield Frame(number, None, time, pixels.transpose(2, 0, 1))


class ImageFrames:
    """Image files as a sequence of frames.

    Attributes:
        paths: The files.
        length: Their number.
        rate: Frames per second. Unless it is given, it is 24 and the frames have no times.
    """

    def __init__(self, paths: Sequence[Path], rate: float | None = None) -> None:
        self.paths, self._given_rate = paths, rate
        self.length, self.rate = len(paths), rate or _DEFAULT_FPS

    def frames(self, numbers: range) -> Iterator[Frame]:
        """Yield the frames that have these numbers."""
        for number in numbers:
            path, time = self.paths[number], self._given_rate and number / self._given_rate
            yield Frame(number, path, time, self.read(path))

    def read(self, path: Path) -> np.ndarray:
        """Read one file as 3×H×W. Override it for other formats or further checks."""
        return np.asarray(read_image(path)).transpose(2, 0, 1)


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
