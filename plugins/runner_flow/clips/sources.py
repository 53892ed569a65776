"""Where `runner flow` takes its frames from: a video, a folder, or pictures named one by one."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
from natsort import natsort_keygen, ns

from runner import UserError, warn
from runner_flow.datasets.pairs import check_same_size
from runner_flow.datasets.roots import list_folder
from runner_flow.formats import frame_size, read_frame
from runner_flow.formats.frames import EXTENSIONS
from runner_flow.formats.video import VideoFile
from runner_flow.progress import how_many

Key = TypeVar("Key", bound=Hashable)
_RATE_OF_PICTURES = 24.0


@dataclass(frozen=True)
class Frame:
    """One frame, with 3×H×W pixels from 0 to 255.

    Args:
        label: Its number in a video, or its file.
        time: In seconds; None for a picture, unless a rate was given.
    """

    name: str
    label: int | str
    time: float | None
    pixels: np.ndarray


class Source(Protocol):
    length: int
    size: tuple[int, int]
    #: Frames a second.
    rate: float

    def name(self, number: int) -> str:
        """What the files of the pair that starts at this frame are called."""

    def frames(self, numbers: range) -> Iterator[Frame]: ...

    def fingerprint(self, number: int) -> str:
        """Changes if the frame does, but not if its file is only moved."""


def open_source(inputs: Sequence[Path], rate: float | None) -> Source:
    for path in inputs:
        if not path.exists():
            raise UserError(f"{path} does not exist")
        if not (path.is_file() or path.is_dir()):
            raise UserError(f"{path} is neither a file nor a folder")
    if len(inputs) > 1:
        return _named_pictures(inputs, rate)
    (path,) = inputs
    if path.is_dir():
        return _folder(path, rate)
    if _is_picture(path) and path.suffix.lower() != ".gif":
        raise UserError(f"{path} counts as one picture; name two, a folder, a video or a GIF")
    if rate:
        raise UserError("--fps is for pictures; a video has times of its own")
    return _Video(VideoFile(path))


class _Video:
    def __init__(self, video: VideoFile) -> None:
        self._video, self._digest = video, file_digest(video.path)
        self.length, self.size, self.rate = video.length, video.size, video.rate

    def name(self, number: int) -> str:
        return f"{number:06d}"

    def frames(self, numbers: range) -> Iterator[Frame]:
        for number, time, pixels in self._video.frames(numbers):
            yield Frame(self.name(number), number, time, pixels.transpose(2, 0, 1))

    def fingerprint(self, number: int) -> str:
        return f"{self._digest} {number}"


class _Pictures:
    def __init__(self, paths: Sequence[Path], size: tuple[int, int], rate: float | None) -> None:
        self._paths, self._given_rate = paths, rate
        self.length, self.size, self.rate = len(paths), size, rate or _RATE_OF_PICTURES
        self._names = [path.stem for path in paths]
        if len({name.casefold() for name in self._names[:-1]}) < len(paths) - 1:
            self._names = [f"{number:06d}-{name}" for number, name in enumerate(self._names)]

    def name(self, number: int) -> str:
        return self._names[number]

    def frames(self, numbers: range) -> Iterator[Frame]:
        for number in numbers:
            path, time = self._paths[number], self._given_rate and number / self._given_rate
            try:
                pixels = read_frame(path)
            except UserError as error:
                raise UserError(
                    f"{error}; mend or remove it, and the same command goes on"
                ) from None
            check_same_size(self._paths[0], self.size, path, pixels.shape[1:])
            yield Frame(self._names[number], str(path.absolute()), time, pixels)

    def fingerprint(self, number: int) -> str:
        return file_digest(self._paths[number])


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{path}: {str(error.strerror).lower()}") from None


def _named_pictures(paths: Sequence[Path], rate: float | None) -> _Pictures:
    if others := [path for path in paths if path.is_dir() or not _is_picture(path)]:
        raise UserError(
            f"{others[0]} is not a picture; name several pictures, or one folder or video, and "
            "where to write with --output"
        )
    if len(paths) > 2 and (swapped := _out_of_order(paths, ns.INT)):
        warn(f"{swapped[0]} comes before {swapped[1].name}, as named; a folder is sorted by number")
    size = frame_size(paths[0])
    for path in paths[1:]:
        check_same_size(paths[0], size, path, frame_size(path))
    return _Pictures(paths, size, rate)


def _is_other_than_file(path: Path) -> bool:
    """False for a dead link, which is a frame that cannot be read."""
    return path.exists() and not path.is_file()


def _folder(folder: Path, rate: float | None) -> _Pictures:
    listed = [folder / name for name in list_folder(folder)]
    sizes, faults = {}, []
    for path in (path for path in listed if _is_picture(path) and not _is_other_than_file(path)):
        try:
            sizes[path] = frame_size(path)
        except UserError as error:
            faults.append(str(error))
    if faults:
        warn(f"left out {how_many(len(faults), 'unreadable picture')}, such as {faults[0]}")
    if len(sizes) < 2:
        inner = next((path for path in listed if path.is_dir()), None)
        raise UserError(
            f"flow needs at least two frames, and {folder} holds {how_many(len(sizes), 'picture')}"
            + f"; is it {inner} that you mean?" * bool(inner)
        )
    size = _commonest(sizes, sizes.__getitem__)
    if strays := [path for path in sizes if sizes[path] != size]:
        warn(
            f"left out {how_many(len(strays), 'picture')} of another size than {size[0]}×{size[1]}"
            f", such as {strays[0]}"
        )
    frames = _without_copies([path for path in sizes if sizes[path] == size])
    if swapped := _out_of_order(frames, ns.FLOAT | ns.NOEXP):
        raise UserError(
            f"{swapped[0]} comes before {swapped[1].name} if their dots part two numbers, and "
            "after it if they are decimal points; give all names as many digits"
        )
    return _Pictures(frames, size, rate)


def _out_of_order(paths: Sequence[Path], numbers: int) -> tuple[Path, Path] | None:
    """The first neighbours whose names' numbers fall."""
    key = natsort_keygen(lambda path: path.stem, numbers | ns.IGNORECASE)
    digits = re.compile(r"\d+")
    alike = ((a, b) for a, b in pairwise(paths) if digits.split(str(a)) == digits.split(str(b)))
    return next(((a, b) for a, b in alike if a.parent == b.parent and key(a) > key(b)), None)


def _without_copies(paths: Sequence[Path]) -> list[Path]:
    """0001.jpg beside 0001.png is the same frame twice, and would make a pair without motion."""
    usual = _commonest(paths, lambda path: path.suffix.lower())
    kept: dict[str, Path] = {}
    for path in paths:
        if path.stem not in kept or path.suffix.lower() == usual:
            kept[path.stem] = path
    if copies := [path for path in paths if kept[path.stem] != path]:
        warn(
            f"left out {how_many(len(copies), 'picture')} named like another but for the "
            f"extension, such as {copies[0]}"
        )
    return [*kept.values()]


def _commonest(paths: Iterable[Path], key: Callable[[Path], Key]) -> Key:
    return Counter(map(key, paths)).most_common(1)[0][0]


def _is_picture(path: Path) -> bool:
    return path.suffix[1:].lower() in EXTENSIONS
