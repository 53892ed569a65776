"""The folder that `runner flow` writes: its files, its index, and whose results it holds."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from runner import UserError, write_whole
from runner_flow.formats import read_flow, write_flow

FORMAT = 1
_KIND = "runner flow"
_LARGEST_INDEX = 2**30
#: Holds the flow under --format none, until the clip's colour scale is known.
_SCRATCH = ".flow"
_FOLDERS = ("flow", "backward", "occlusion", "warped", "pictures", _SCRATCH)


class Folder:
    """A pair has a file of its name in each of the folders that were asked for."""

    def __init__(self, root: Path, file_format: str, size: tuple[int, int]) -> None:
        self.root, self.keeps_flow = root, file_format != "none"
        self.index = root / "index.json"
        self.video, self.legend = root / "flow.mp4", root / "legend.png"
        self._extension = file_format if self.keeps_flow else "png"
        # KITTI's PNG is the smallest format, but ends at 512, so the scratch files count in steps.
        self._step = 1 if self.keeps_flow else max(max(size) / 512, 1)

    def path(self, kind: str, name: str) -> Path:
        extension = self._extension if kind in ("flow", "backward") else "png"
        folder = _SCRATCH if kind == "flow" and not self.keeps_flow else kind
        return self.root / folder / f"{name}.{extension}"

    def write_flow(self, name: str, flow: np.ndarray) -> None:
        stored = flow if self.keeps_flow else (flow / self._step).clip(-511, 511)
        write_flow(self.path("flow", name), stored)

    def read_flow(self, name: str) -> np.ndarray:
        return read_flow(self.path("flow", name)) * np.float32(self._step)

    def own_paths(self) -> list[Path]:
        return [*(self.root / name for name in _FOLDERS), self.video, self.legend, self.index]

    def read_index(self) -> dict[str, Any] | None:
        """None for a folder that holds no results. One that holds other people's is refused."""
        taken = [path for path in self.own_paths() if path.exists() or path.is_symlink()]
        if not taken:
            return None
        try:
            with self.index.open("rb") as file:
                index = json.loads(file.read(_LARGEST_INDEX))
        except (OSError, ValueError, RecursionError):
            index = None
        if not (isinstance(index, dict) and index.get("made_by") == _KIND):
            raise UserError(
                f"--output {self.root}: it holds {taken[0].name}, but no index.json of runner "
                "flow that can be read; name another folder"
            )
        if index.get("format") != FORMAT:
            raise UserError(
                f"{self.index}: its format ({index.get('format')}) is not this runner's "
                f"({FORMAT}); upgrade"
            )
        return index

    def write_index(self, contents: Mapping[str, Any]) -> None:
        text = json.dumps({"made_by": _KIND, "format": FORMAT, **contents}, indent=1)
        with write_whole(self.index, durable=True) as file:
            file.write(f"{text}\n".encode())

    def remove(self, *paths: Path) -> None:
        for path in paths:
            try:
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
            except OSError as error:
                raise UserError(f"cannot remove {path}: {error.strerror}") from None

    def remove_scratch(self) -> None:
        self.remove(self.root / _SCRATCH)

    def free_bytes(self) -> int:
        nearest = next(p for p in (self.root, *self.root.absolute().parents) if p.exists())
        return shutil.disk_usage(nearest).free

    def used_bytes(self) -> int:
        files = (file for path in self.own_paths() for file in (path, *path.glob("*")))
        return sum(file.stat().st_size for file in files if file.is_file())

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.root / ".lock")
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout:
            raise UserError(f"--output {self.root}: another job is using this folder") from None
        except OSError as error:
            cause = "it is a file" if self.root.is_file() else str(error.strerror).lower()
            raise UserError(f"--output {self.root}: {cause}") from None
        try:
            yield
        finally:
            lock.release()
