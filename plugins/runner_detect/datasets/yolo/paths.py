"""Finding the paths that a data.yaml or a list of pictures names."""

import os
from pathlib import Path, PureWindowsPath

from runner import UserError, warn
from runner_detect.datasets.yolo.labels import IMAGE_FOLDERS

_MAX_PATH_LENGTH = 4096


class PathNotFound(UserError):
    """A path that is named cannot be found."""


class PathFinder:
    """Finds one file's paths, which start from wherever its tool was run, often on another machine.

    It tries the file's folder, that folder's parent and the working directory, and then the
    path's last parts within the file's folder.
    """

    def __init__(self, file: Path) -> None:
        self._file, self._folders = file, [file.parent]
        #: For each path found, the entry that gave it and whether that was shortened.
        self._entries: dict[Path, tuple[Path, bool]] = {}
        self._has_warned = False

    def start_from(self, text: str) -> None:
        """Take a data.yaml's `path`. Ultralytics looks for it in a folder called datasets."""
        given = _as_path(text)
        in_datasets = [start / "datasets" / given for start in (*self._starts(), Path(".."))]
        found = self._whole(given) or _existing(in_datasets) or self._shortened(given)
        if found:
            self._folders.insert(0, found)
        self._warn_if_moved(given, self._folders[0], f"{self._file}: path")

    def find(self, text: str, context: str, warns_once: bool = False) -> Path:
        """`context` starts each message. A list `warns_once`, since all its lines move alike."""
        given = _as_path(text)
        whole = self._whole(given)
        found = whole or self._shortened(given)
        if not found:
            raise PathNotFound(f"{context}: {text[:200]!r} does not exist", parameter="root")
        other, was_shortened = self._entries.setdefault(found.absolute(), (given, not whole))
        if other != given and (was_shortened or not whole):
            lost, kept = (other, given) if whole else (given, other)
            raise UserError(
                f"{context}: {lost} does not exist, and {found} cannot stand in for it, since "
                f"that is already taken for {kept}; mount it, or correct the path",
                parameter="root",
            )
        if not (whole or (warns_once and self._has_warned)):
            self._warn_if_moved(given, found, context)
        return found

    def _starts(self) -> list[Path]:
        return [*self._folders, *(folder.absolute().parent for folder in self._folders), Path()]

    def _whole(self, given: Path) -> Path | None:
        return _existing([start / given for start in self._starts()])

    def _shortened(self, given: Path) -> Path | None:
        ends = [Path(*given.parts[skipped:]) for skipped in range(1, len(given.parts))]
        # Any set has a folder of that name, and it holds all parts.
        ends = [end for end in ends if str(end).lower() not in IMAGE_FOLDERS]
        return _existing([folder / end for end in ends for folder in self._folders])

    def _warn_if_moved(self, given: Path, found: Path, context: str) -> None:
        if PureWindowsPath(str(given)).root and not _existing([given]):  # absolute on any system
            self._has_warned = True
            warn(f"{context}: {given} does not exist, so {found.absolute()} is read in its place")


def _as_path(text: str) -> Path:
    if len(text) > _MAX_PATH_LENGTH:
        raise UserError(f"a path is over the limit of {_MAX_PATH_LENGTH:,} characters", "root")
    return Path(os.path.expanduser(text.strip("\"'").replace("\\", "/")))  # noqa: PTH111


def _existing(paths: list[Path]) -> Path | None:
    # Path.exists raises at a name that is too long.
    return next((path for path in paths if os.path.exists(path)), None)  # noqa: PTH110
