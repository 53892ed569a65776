"""The folder that `runner flow` writes: where each of its files is."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from runner import Lock, UserError
from runner_flow.formats import read_flow, write_flow

#: Holds the flow under --format none, until the clip's colour scale is known.
_SCRATCH = ".flow"
PER_PAIR = ("flow", "backward", "occlusion", "warped", "pictures")
_SINGLE = {"video": "flow.mp4", "legend": "legend.png"}
KINDS = (*PER_PAIR, *_SINGLE)


class Folder:
    """A pair has a file of its name in each of the folders that were asked for."""

    def __init__(self, root: Path, file_format: str, size: tuple[int, int]) -> None:
        self.root, self.keeps_flow = root, file_format != "none"
        self._extension = file_format if self.keeps_flow else "png"
        # KITTI's PNG is the smallest format, but ends at 512, so the scratch files count in steps.
        self._step = 1 if self.keeps_flow else max(max(size) / 512, 1)

    def place(self, kind: str) -> Path:
        """The folder or the one file of a kind of output."""
        if kind == "flow" and not self.keeps_flow:
            return self.root / _SCRATCH
        return self.root / _SINGLE.get(kind, kind)

    def path(self, kind: str, name: str) -> Path:
        extension = self._extension if kind in ("flow", "backward") else "png"
        return self.place(kind) / f"{name}.{extension}"

    def write_flow(self, name: str, flow: np.ndarray) -> None:
        stored = flow if self.keeps_flow else (flow / self._step).clip(-511, 511)
        write_flow(self.path("flow", name), stored)

    def read_flow(self, name: str) -> np.ndarray:
        return read_flow(self.path("flow", name)) * np.float32(self._step)

    def files(self, kinds: Iterable[str], names: Sequence[str]) -> Iterator[Path]:
        """Those that are there."""
        for kind in kinds:
            paths = (self.path(kind, n) for n in names) if kind in PER_PAIR else [self.place(kind)]
            yield from filter(Path.exists, paths)

    def remove(self, kinds: Sequence[str], names: Sequence[str]) -> None:
        """File by file, since people may have put their own beside them."""
        for path in self.files(kinds, names):
            try:
                path.unlink()
            except OSError as error:
                raise UserError(f"cannot remove {path}: {error.strerror}") from None
        for kind in kinds:
            with suppress(OSError):
                self.place(kind).rmdir()

    def free_bytes(self) -> int:
        nearest = next(p for p in (self.root, *self.root.absolute().parents) if p.exists())
        return shutil.disk_usage(nearest).free

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = Lock(self.root / ".lock", guards=self.root)
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            if not lock.acquire(timeout=0):
                raise UserError(f"--output {self.root}: another job is using this folder")
        except OSError as error:
            cause = "it is a file" if self.root.is_file() else str(error.strerror).lower()
            raise UserError(f"--output {self.root}: {cause}") from None
        try:
            yield
        finally:
            lock.release()


def is_written(path: Path) -> bool:
    """A power cut can leave files that have their names, and nothing in them."""
    return path.exists() and path.stat().st_size > 0
