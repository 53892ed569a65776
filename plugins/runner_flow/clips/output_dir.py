"""The layout of the folder that `runner flow` writes."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from runner import UserError
from runner_flow.clips.pair_scales import PairScales
from runner_flow.formats import denseflow, read_flow, write_flow

#: With --format none, this folder holds the flow until the clip's colour scale is known.
_SCRATCH_DIR = ".flow"
#: The kinds of output, as index.json names them. These have a subfolder, with a file per pair.
PER_PAIR = (
    "flow",
    "backward",
    "occlusion",
    "warped",
    "confidence",
    "confidence_images",
    "pictures",
    "vectors",
)
_SINGLE_FILES = {
    "video": "flow.mp4",
    "legend": "legend.png",
    "confidence_legend": "confidence-legend.png",
    "summary": "summary.csv",
}
KINDS = (*PER_PAIR, *_SINGLE_FILES)


class OutputDir:
    """The output folder of `runner flow`: a subfolder per kind of output, with a file per pair."""

    def __init__(
        self, root: Path, file_format: str, size: tuple[int, int], bound: float = 1.0, rank: int = 0
    ) -> None:
        self.root, self.keeps_flow, self._bound = root, file_format != "none", bound
        self.scales = PairScales(root, rank)
        self._extension = file_format if self.keeps_flow else "png"
        # Scratch flow is scaled down to fit KITTI's PNG, which is compact but limited to ±512.
        self._unit = 1 if self.keeps_flow else max(max(size) / 512, 1)

    def location(self, kind: str) -> Path:
        """Return the subfolder, or the single file, that holds a kind of output."""
        if kind == "flow" and not self.keeps_flow:
            return self.root / _SCRATCH_DIR
        return self.root / _SINGLE_FILES.get(kind, kind)

    def path(self, kind: str, name: str) -> Path:
        """Return the path of the pair `name`'s output file of a `kind`, such as "flow"."""
        return self.paths(kind, name)[0]

    def paths(self, kind: str, name: str) -> list[Path]:
        """Like `path`, but return both files if the flow is stored as two JPEGs."""
        extension = {"confidence": "npy", "vectors": "csv"}.get(kind, "png")
        if kind in ("flow", "backward"):
            extension = self._extension
        if extension == "jpg":
            return denseflow.paths(self.location(kind), name)
        return [self.location(kind) / f"{name}.{extension}"]

    def has(self, kind: str, name: str) -> bool:
        """Return whether a pair's output of a kind is written."""
        return all(map(is_written, self.paths(kind, name)))

    def write_flow(self, name: str, flow: np.ndarray) -> None:
        self.write_as(
            "flow", name, flow if self.keeps_flow else (flow / self._unit).clip(-511, 511)
        )

    def write_as(self, kind: str, name: str, flow: np.ndarray) -> None:
        """Write a pair's "flow" or its "backward" flow, in the job's format."""
        if self._extension == "jpg":
            denseflow.write(self.paths(kind, name), flow, self._bound)
        else:
            write_flow(self.path(kind, name), flow)

    def read_flow(self, name: str) -> np.ndarray:
        if self._extension == "jpg":
            return denseflow.read(self.paths("flow", name), self._bound)
        flow = read_flow(self.path("flow", name))
        return flow if self.keeps_flow else flow * np.float32(self._unit)

    def files(self, kinds: Iterable[str], names: Sequence[str]) -> Iterator[Path]:
        """Yield the existing output files of the given `kinds`, for the pairs in `names`."""
        for kind in kinds:
            if kind in PER_PAIR:
                yield from filter(Path.exists, (p for n in names for p in self.paths(kind, n)))
            elif self.location(kind).exists():
                yield self.location(kind)

    def remove(self, kinds: Sequence[str], names: Sequence[str]) -> None:
        """Delete outputs file by file, since the user may have put other files beside them."""
        for path in self.files(kinds, names):
            try:
                path.unlink()
            except OSError as error:
                raise UserError(f"cannot remove {path}: {error.strerror}") from None
        for kind in kinds:
            with suppress(OSError):
                self.location(kind).rmdir()

    def free_bytes(self) -> int:
        nearest = next(p for p in (self.root, *self.root.absolute().parents) if p.exists())
        return shutil.disk_usage(nearest).free


def is_written(path: Path) -> bool:
    """Return whether a file exists and is not empty. A power cut can leave empty files."""
    return path.exists() and path.stat().st_size > 0
