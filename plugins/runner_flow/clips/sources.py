"""The frame sources of `runner flow`: a video, a folder, or a list of image files."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
from natsort import natsort_keygen, ns

from runner import (
    Frame,
    ImageFrames,
    UserError,
    VideoFrames,
    input_kind,
    list_folder,
    pluralize,
    warn,
)
from runner_flow.datasets.pairs import check_same_size
from runner_flow.formats import frame_size, read_frame
from runner_flow.formats.frames import EXTENSIONS

Key = TypeVar("Key", bound=Hashable)


class Source(Protocol):
    """The input of `runner flow`: a sequence of frames of one size, from a video or from images."""

    length: int
    size: tuple[int, int]
    #: Frames per second.
    rate: float

    def name(self, number: int) -> str:
        """Return the output file stem of the pair whose first frame is `number`."""

    def frames(self, numbers: range) -> Iterator[Frame]: ...

    def fingerprint(self, number: int) -> str:
        """Return a string that identifies frame `number` by its content, not by its path."""


def open_source(inputs: Sequence[Path], rate: float | None) -> Source:
    """Open the inputs of `runner flow` as one sequence of frames."""
    kind, path = input_kind(inputs), inputs[0]
    if kind == "folder":
        return _open_folder(path, rate)
    if kind == "images" and len(inputs) == 1:
        raise UserError(f"{path} is a single image; name two, a folder, a video or a GIF")
    if kind == "images":
        return _open_images(inputs, rate)
    if rate:
        raise UserError("--fps is for images; a video has its own timestamps")
    return _Video(path)


class _Video(VideoFrames):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._digest = file_digest(path)

    def name(self, number: int) -> str:
        return f"{number:06d}"

    def fingerprint(self, number: int) -> str:
        return f"{self._digest} {number}"


class _Images(ImageFrames):
    def __init__(self, paths: Sequence[Path], size: tuple[int, int], rate: float | None) -> None:
        super().__init__(paths, rate)
        self.size, self._names = size, [path.stem for path in paths]
        if len({name.casefold() for name in self._names[:-1]}) < len(paths) - 1:
            self._names = [f"{number:06d}-{name}" for number, name in enumerate(self._names)]

    def name(self, number: int) -> str:
        return self._names[number]

    def read(self, path: Path) -> np.ndarray:
        try:
            pixels = read_frame(path)
        except UserError as error:
            raise UserError(f"{error}; fix or remove it, and the same command resumes") from None
        check_same_size(self.paths[0], self.size, path, pixels.shape[1:])
        return pixels

    def fingerprint(self, number: int) -> str:
        return file_digest(self.paths[number])


def file_digest(path: Path) -> str:
    """Return a file's SHA-256 in hexadecimal."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{path}: {str(error.strerror).lower()}") from None


def _open_images(paths: Sequence[Path], rate: float | None) -> _Images:
    if len(paths) > 2 and (swapped := _out_of_order(paths, ns.INT)):
        warn(f"{swapped[0]} comes before {swapped[1].name}, as named; a folder is sorted by number")
    size = frame_size(paths[0])
    for path in paths[1:]:
        check_same_size(paths[0], size, path, frame_size(path))
    return _Images(paths, size, rate)


def _is_other_than_file(path: Path) -> bool:
    """Return whether the path is a folder or a special file. False for a broken symlink."""
    return path.exists() and not path.is_file()


def _open_folder(folder: Path, rate: float | None) -> _Images:
    """Open a folder's frames, and warn about images that are unreadable or of another size."""
    listed = [folder / name for name in list_folder(folder)]
    sizes, errors = {}, []
    for path in listed:
        if not _is_image(path) or _is_other_than_file(path):
            continue
        try:
            sizes[path] = frame_size(path)
        except UserError as error:
            errors.append(str(error))
    if errors:
        warn(f"left out {pluralize(len(errors), 'unreadable image')}, such as {errors[0]}")
    if len(sizes) < 2:
        inner = next((path for path in listed if path.is_dir()), None)
        hint = f"; did you mean {inner}?" if inner else ""
        found = pluralize(len(sizes), "image")
        raise UserError(f"flow needs at least two frames, and {folder} holds {found}{hint}")
    size = _most_common(sizes, sizes.__getitem__)
    if outliers := [path for path in sizes if sizes[path] != size]:
        warn(
            f"left out {pluralize(len(outliers), 'image')} of another size than {size[0]}×{size[1]}"
            f", such as {outliers[0]}"
        )
    frames = _drop_duplicates([path for path in sizes if sizes[path] == size])
    if swapped := _out_of_order(frames, ns.FLOAT | ns.NOEXP):
        raise UserError(
            f"{swapped[0]} comes before {swapped[1].name} if their dots separate numbers, and "
            "after it if they are decimal points; give all names the same number of digits"
        )
    return _Images(frames, size, rate)


def _out_of_order(paths: Sequence[Path], numbers: int) -> tuple[Path, Path] | None:
    """Return the first two adjacent paths whose file names count down, or None.

    `numbers` holds the natsort flags that say how to parse the numbers in a name.
    """
    key = natsort_keygen(lambda path: path.stem, numbers | ns.IGNORECASE)
    digits = re.compile(r"\d+")
    alike = ((a, b) for a, b in pairwise(paths) if digits.split(str(a)) == digits.split(str(b)))
    return next(((a, b) for a, b in alike if a.parent == b.parent and key(a) > key(b)), None)


def _drop_duplicates(paths: Sequence[Path]) -> list[Path]:
    """Keep one file per stem: 0001.jpg beside 0001.png would make a pair without motion."""
    main_suffix = _most_common(paths, lambda path: path.suffix.lower())
    kept: dict[str, Path] = {}
    for path in paths:
        if path.stem not in kept or path.suffix.lower() == main_suffix:
            kept[path.stem] = path
    if duplicates := [path for path in paths if kept[path.stem] != path]:
        warn(
            f"left out {pluralize(len(duplicates), 'image')} whose name differs from another's "
            f"only in the extension, such as {duplicates[0]}"
        )
    return [*kept.values()]


def _most_common(paths: Iterable[Path], key: Callable[[Path], Key]) -> Key:
    return Counter(map(key, paths)).most_common(1)[0][0]


def _is_image(path: Path) -> bool:
    return path.suffix[1:].lower() in EXTENSIONS
