"""Finding and reading the frames that `runner predict` was given."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.console import warn
from runner.errors import UserError, pluralize
from runner.vision.folders import describe_contents, list_images
from runner.vision.formats import image_header
from runner.vision.frames import Frame, ImageFrames, VideoFrames, input_kind, select_frames
from runner.vision.reader import ImageReader


class Inputs:
    """The selected frames of a video, or images of any sizes.

    Attributes:
        source: The video or the image files.
        numbers: The positions that --start, --stop and --stride select.
        names: For images, each one's path below the folder, or as it was given.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        ignored: Sequence[Path],
        start: int,
        stop: int | None,
        step: int,
        reader: ImageReader,
    ) -> None:
        kind, first = input_kind(paths), paths[0]
        self.source: VideoFrames | ImageFrames
        self.names = [path.as_posix() for path in paths]
        if kind == "video":
            self.source = VideoFrames(first, reader)
            if self.source.length == 1 and first.suffix.lower() == ".gif":
                self.source = ImageFrames(paths)
        elif kind == "folder":
            self.names = _list_except(first, ignored)
            self.source = ImageFrames([first / name for name in self.names])
        else:
            self.source = ImageFrames(paths)
        self.numbers = select_frames(self.source.length, start, stop, step)
        files = self.source.paths if isinstance(self.source, ImageFrames) else paths
        self.source.reader = reader.fit(files)
        if not self.is_video:
            next(self.frames())  # If none can be read, that shows before anything is written.

    @property
    def is_video(self) -> bool:
        return isinstance(self.source, VideoFrames)

    def frames(self) -> Iterator[Frame]:
        """Yield the frames. Of many images, those that cannot be read are left out."""
        if isinstance(self.source, VideoFrames):
            yield from self.source.frames(self.numbers)
            return
        errors = []
        for number in self.numbers:
            try:
                yield from self.source.frames(range(number, number + 1))
                _warn_if_animated(self.source.paths[number])
            except UserError as error:
                errors.append(str(error))
        if len(errors) == len(self.numbers):
            raise UserError(errors[0])
        if errors:
            warn(f"left out {pluralize(len(errors), 'unreadable image')}, such as {errors[0]}")


def _list_except(folder: Path, ignored: Sequence[Path]) -> list[str]:
    """List a folder's images, without the `ignored` subfolders, which hold earlier outputs."""
    root = folder.resolve()
    inner = [path.resolve() for path in ignored if path.resolve().is_relative_to(root)]
    prefixes = tuple(f"{path.relative_to(root).as_posix()}/" for path in inner)
    names = [name for name in list_images(folder) if not name.startswith(prefixes)]
    if not names:
        raise UserError(
            f"{folder} holds no images (it has {describe_contents(folder)}); a video has to be "
            "named by its file"
        )
    return names


def _warn_if_animated(path: Path) -> None:
    if image_header(path).num_frames > 1:
        warn(f"of a {path.suffix.lower()} file with several frames, only the first is used")
