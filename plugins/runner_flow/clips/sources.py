"""The frame sources of `runner flow`: a video, stacks, a folder, or a list of image files."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import Annotated, Protocol, TypeVar

import numpy as np
from natsort import natsort_keygen, ns

from runner import (
    Frame,
    ImageFrames,
    ImageHeader,
    ImageReader,
    IntensityRange,
    StackFrames,
    UserError,
    VideoFrames,
    between,
    collect_warnings,
    describe_contents,
    image_header,
    image_names,
    input_kind,
    notice,
    pluralize,
    warn,
)
from runner_flow.datasets.pairs import check_same_size
from runner_flow.formats import read_frame

Key = TypeVar("Key", bound=Hashable)
FrameRate = Annotated[float, between(1e-9, 1e9)]
_STACK_EXTENSIONS = (".tif", ".tiff", ".webp", ".npy")


class Source(Protocol):
    """The input of `runner flow`: a sequence of frames of one size, from a video or from images."""

    length: int
    size: tuple[int, int]
    #: Frames per second.
    rate: float
    pixel_aspect: float
    reader: ImageReader
    #: The files that hold the frames.
    paths: Sequence[Path]

    def name(self, number: int) -> str:
        """Return the output file stem for frame `number`."""

    def frames(self, numbers: range) -> Iterator[Frame]: ...

    def seek(self, numbers: range) -> list[Frame]: ...

    def fingerprint(self, number: int) -> str:
        """Return a string that identifies frame `number` by its content, not by its path."""


def open_source(inputs: Sequence[Path], rate: float | None, is_paired: bool = False) -> Source:
    """Open the inputs of `runner flow` as one sequence of frames.

    If the frames are paired by their position, as in PIV, none may be left out.
    """
    path = inputs[0]
    if not path.exists() and re.search(r"%0?\d*d|#", path.name):
        raise UserError(f"{path} does not exist; for a sequence of frames, name its folder")
    kind = input_kind(inputs)
    if kind == "folder":
        return _open_folder(path, rate, is_paired)
    if len(inputs) > 1:
        return _open_images(inputs, rate)
    if kind == "images" and image_header(path).num_frames == 1:
        raise UserError(f"{path} is a single image; name two, a folder, a video or a stack")
    if path.suffix.lower() in _STACK_EXTENSIONS:
        return _Stacks(inputs, rate)
    return _Video(path, rate)


def default_output(source: Path, ending: str) -> Path:
    """Return a command's output folder for a source, such as work/clip-flow."""
    return Path("work", f"{source.resolve().name if source.is_dir() else source.stem}-{ending}")


def override_reader(
    stored: ImageReader, intensity_range: IntensityRange | None, channel: int | None
) -> ImageReader:
    """Apply a command's --intensity_range and --channel to the reader that came with weights."""
    channel = stored.channel if channel is None else channel
    if intensity_range is None:
        return replace(stored, channel=channel)
    return ImageReader(intensity_range, channel)


def fit_reader(source: Source) -> list[float | str] | None:
    """Measure the source's intensity range if it needs one. Return it with its type of values."""
    reader = source.reader = source.reader.fit(source.paths)
    try:  # A wrong --channel must show before any earlier results are deleted.
        next(source.frames(range(1)), None)
    except UserError as error:
        if error.parameter == "channel":
            raise
    if not (isinstance(reader.intensity_range, tuple) and reader.value_type):
        return None
    low, high = map(float, reader.intensity_range)
    notice(f"Intensity range: {low:g} to {high:g}")
    return [low, high, reader.value_type]


def still_images(folder: Path) -> list[Path]:
    """List a folder's images and TIFF stacks. Animations count too if there are two others."""
    with collect_warnings():  # They are shown if the folder is opened.
        images = [folder / name for name in image_names(folder)]
    stills = list(islice((path for path in images if not is_animation(path)), 2))
    return images if len(stills) == 2 else stills


def is_animation(path: Path) -> bool:
    """Tell whether a file is a GIF, PNG or WebP of several frames."""
    return path.suffix.lower() in (".gif", ".png", ".webp") and count_frames(path) > 1


def count_frames(path: Path) -> int:
    """Count an image file's frames. One that cannot be read has none."""
    try:
        return image_header(path).num_frames if path.is_file() else 0
    except UserError:
        return 0


class _Video(VideoFrames):
    def __init__(self, path: Path, rate: float | None) -> None:
        super().__init__(path, ImageReader())
        self.paths: Sequence[Path] = [path]
        self._given_rate, self.rate = rate, rate or self.rate

    @cached_property
    def _digest(self) -> str:
        return file_digest(self.paths[0])

    def frames(self, numbers: range) -> Iterator[Frame]:
        return map(self._retimed, super().frames(numbers))

    def seek(self, numbers: range) -> list[Frame]:
        return [*map(self._retimed, super().seek(numbers))]

    def _retimed(self, frame: Frame) -> Frame:
        return replace(frame, time=frame.number / self.rate) if self._given_rate else frame

    def name(self, number: int) -> str:
        return f"{number:06d}"

    def fingerprint(self, number: int) -> str:
        return f"{self._digest} {number}"


class _Stacks(StackFrames):
    def __init__(self, paths: Sequence[Path], rate: float | None) -> None:
        super().__init__(paths, rate)
        self.paths, self._digests = paths, dict[Path, str]()

    def name(self, number: int) -> str:
        return f"{number:06d}"

    def fingerprint(self, number: int) -> str:
        path, page = self.locate(number)
        if path not in self._digests:
            self._digests[path] = file_digest(path)
        return f"{self._digests[path]} {page}"


class _Images(ImageFrames):
    def __init__(self, paths: Sequence[Path], header: ImageHeader, rate: float | None) -> None:
        super().__init__(paths, rate)
        self.size, self.pixel_aspect = header.size, header.pixel_aspect
        self._names = [path.stem for path in paths]
        unique = {name.casefold() for name in self._names[:-1]}
        if len(unique) < len(paths) - 1:
            self._names = [f"{number:06d}-{name}" for number, name in enumerate(self._names)]
        elif self._names[-1].casefold() in unique:  # The last frame seldom names a pair.
            self._names[-1] = f"{len(paths) - 1:06d}-{self._names[-1]}"

    def name(self, number: int) -> str:
        return self._names[number]

    def read(self, path: Path) -> np.ndarray:
        try:
            pixels = read_frame(path, self.reader)
        except UserError as error:
            if error.parameter:
                raise
            raise UserError(f"{error}; fix or remove it, and the same command resumes") from None
        check_same_size(self.paths[0], self.size, path, pixels.shape[1:])
        return pixels

    def seek(self, numbers: range) -> list[Frame]:
        return list(self.frames(numbers))

    def fingerprint(self, number: int) -> str:
        return file_digest(self.paths[number])


def file_digest(path: Path) -> str:
    """Return a file's SHA-256 in hexadecimal."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{path}: {str(error.strerror).lower()}") from None


def _open_images(paths: Sequence[Path], rate: float | None) -> Source:
    if len(paths) > 2 and (swapped := _out_of_order(paths, ns.INT)):
        warn(f"{swapped[0]} comes before {swapped[1].name}, as named; a folder is sorted by number")
    headers = {path: image_header(path) for path in paths}
    for path, header in headers.items():
        check_same_size(paths[0], headers[paths[0]].size, path, header.size)
    return _as_source(paths, headers, rate)


def _as_source(
    paths: Sequence[Path], headers: Mapping[Path, ImageHeader], rate: float | None
) -> Source:
    """Make a source of image files, whose frames are their pages if any is a TIFF stack."""
    if other := next((p for p in paths if headers[p].part != headers[paths[0]].part), None):
        raise UserError(
            f"{paths[0]} and {other.name} hold different channels; name only the files of one"
        )
    if any(headers[p].num_frames > 1 and p.suffix.lower() in (".tif", ".tiff") for p in paths):
        if len(paths) > 1:
            notice(f"Joining {len(paths):,} stacks in time; a .txt list would make each a clip")
        return _Stacks(paths, rate)
    return _Images(paths, headers[paths[0]], rate)


def _is_other_than_file(path: Path) -> bool:
    """Return whether the path is a folder or a special file. False for a broken symlink."""
    return path.exists() and not path.is_file()


def _open_folder(folder: Path, rate: float | None, is_paired: bool) -> Source:
    """Open a folder's frames, and warn about images that are unreadable or of another size."""

    def leave_out(images: str) -> None:
        if is_paired:
            raise UserError(f"the pairs would shift by leaving out {images}; remove whole pairs")
        warn(f"left out {images}")

    headers, errors = {}, []
    for path in (folder / name for name in image_names(folder)):
        if not _is_other_than_file(path):
            try:
                headers[path] = image_header(path)
            except UserError as error:
                errors.append(str(error))
    if errors:
        leave_out(f"{pluralize(len(errors), 'unreadable image')}, such as {errors[0]}")
    if sum(header.num_frames for header in headers.values()) < 2:
        found = f"{pluralize(len(headers), 'image')} that can be read"
        raise UserError(
            f"flow needs at least two frames, and {folder} holds {found}; it has "
            f"{describe_contents(folder)}"
        )
    sizes = {path: header.size for path, header in headers.items()}
    size = _most_common(sizes, sizes.__getitem__)
    if outliers := [path for path in sizes if sizes[path] != size]:
        leave_out(
            f"{pluralize(len(outliers), 'image')} of another size than {size[0]}×{size[1]}"
            f", such as {outliers[0]}"
        )
    frames = _drop_duplicates([path for path in sizes if sizes[path] == size])
    if swapped := _out_of_order(frames, ns.FLOAT | ns.NOEXP):
        raise UserError(
            f"{swapped[0]} comes before {swapped[1].name} if their dots separate numbers, and "
            "after it if they are decimal points; give all names the same number of digits"
        )
    return _as_source(frames, headers, rate)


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
