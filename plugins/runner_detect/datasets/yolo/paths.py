"""Resolves the paths in a data.yaml or an image list."""

import os
from pathlib import Path, PureWindowsPath

from runner import UserError, warn
from runner_detect.datasets.yolo.labels import IMAGE_FOLDERS

_MAX_PATH_LENGTH = 4096


class PathNotFound(UserError):
    """A path in a data.yaml or an image list does not exist."""


class PathFinder:
    """Finds the files and folders that a data.yaml or an image list names, even if they have moved.

    A path is tried relative to the file's folder, that folder's parent and the working directory.
    Then its leading parts are dropped one by one, and the rest is tried in the file's folder.
    """

    def __init__(self, file: Path) -> None:
        self._file, self._folders = file, [file.parent]
        #: Maps each found path to the path as written, and whether leading parts were dropped.
        self._entries: dict[Path, tuple[Path, bool]] = {}
        self._has_warned = False

    def set_base(self, text: str) -> None:
        """Look up later paths in the folder that a data.yaml's `path` key names.

        As in Ultralytics, that folder may be inside a datasets/ folder.
        """
        given = _as_path(text)
        in_datasets = [base / "datasets" / given for base in (*self._base_folders(), Path(".."))]
        found = (
            self._find_whole(given) or _first_existing(in_datasets) or self._find_by_suffix(given)
        )
        if found:
            self._folders.insert(0, found)
        self._warn_if_moved(given, self._folders[0], f"{self._file}: path")

    def find(self, text: str, context: str, warn_once: bool = False) -> Path:
        """Resolve one path, or raise `PathNotFound`. Messages start with `context`.

        With `warn_once`, only the first moved path gives a warning, which suits a list of images.
        """
        given = _as_path(text)
        whole = self._find_whole(given)
        found = whole or self._find_by_suffix(given)
        if not found:
            raise PathNotFound(f"{context}: {text[:200]!r} does not exist", parameter="root")
        other, was_shortened = self._entries.setdefault(found.absolute(), (given, not whole))
        if other != given and (was_shortened or not whole):
            lost, kept = (other, given) if whole else (given, other)
            raise UserError(
                f"{context}: {lost} does not exist, and {found} cannot replace it, since "
                f"that is already used for {kept}; mount it, or correct the path",
                parameter="root",
            )
        if not (whole or (warn_once and self._has_warned)):
            self._warn_if_moved(given, found, context)
        return found

    def _base_folders(self) -> list[Path]:
        return [*self._folders, *(folder.absolute().parent for folder in self._folders), Path()]

    def _find_whole(self, given: Path) -> Path | None:
        return _first_existing([base / given for base in self._base_folders()])

    def _find_by_suffix(self, given: Path) -> Path | None:
        suffixes = [Path(*given.parts[skipped:]) for skipped in range(1, len(given.parts))]
        # A bare images/ would match in any dataset, and holds all splits.
        suffixes = [suffix for suffix in suffixes if str(suffix).lower() not in IMAGE_FOLDERS]
        return _first_existing([folder / suffix for suffix in suffixes for folder in self._folders])

    def _warn_if_moved(self, given: Path, found: Path, context: str) -> None:
        is_absolute = bool(PureWindowsPath(str(given)).root)  # in Windows or POSIX form
        if is_absolute and not _first_existing([given]):
            self._has_warned = True
            warn(f"{context}: {given} does not exist, so {found.absolute()} is read instead")


def _as_path(text: str) -> Path:
    if len(text) > _MAX_PATH_LENGTH:
        raise UserError(f"a path is over the limit of {_MAX_PATH_LENGTH:,} characters", "root")
    return Path(os.path.expanduser(text.strip("\"'").replace("\\", "/")))  # noqa: PTH111


def _first_existing(paths: list[Path]) -> Path | None:
    # Unlike os.path.exists, Path.exists raises an error if a name is too long.
    return next((path for path in paths if os.path.exists(path)), None)  # noqa: PTH110
