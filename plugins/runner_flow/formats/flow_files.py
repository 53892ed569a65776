"""Read and write flow files in any supported format."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np

from runner import UserError
from runner_flow.formats import exr, flo, flo5, kitti, npy, npz, pfm

#: Each format is a module with `MAGIC`, the file's first bytes; `size(path)`, which returns the
#: height and width; and `read(path)` and `write(path, field)`, where a field is H×W×2 flow.
FORMATS = {
    ".flo": flo,
    ".flo5": flo5,
    ".pfm": pfm,
    ".npy": npy,
    ".png": kitti,
    ".npz": npz,
    ".exr": exr,
}
_UNKNOWN_ABOVE = 1e9


def flow_size(path: str | Path) -> tuple[int, int]:
    """Return a flow file's height and width, reading only its header."""
    with _format_of(Path(path)) as file_format:
        height, width = file_format.size(Path(path))
        return height, width


def read_flow(path: str | Path) -> np.ndarray:
    """Read flow as 2×H×W float32, NaN where unknown. The format is detected from the contents."""
    with _format_of(Path(path)) as file_format:
        return _mark_unknown(file_format.read(Path(path)).transpose(2, 0, 1))


def write_flow(path: str | Path, flow: np.ndarray) -> None:
    """Save 2×H×W flow in the format of the path's extension, or else as .flo."""
    if flow.ndim != 3 or len(flow) != 2 or not flow.size:
        raise ValueError(f"flow must be 2×H×W, not {flow.shape}")
    file_format = FORMATS.get(Path(path).suffix.lower(), flo)
    file_format.write(Path(path), _mark_unknown(flow).transpose(1, 2, 0))


def _mark_unknown(flow: np.ndarray) -> np.ndarray:
    """Copy flow to float32, with NaN in both components wherever one is huge or not finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        marked = np.array(flow, np.float32, order="C")
        if not -_UNKNOWN_ABOVE <= marked.min(initial=0) <= marked.max(initial=0) <= _UNKNOWN_ABOVE:
            marked[:, ~(np.abs(marked) <= _UNKNOWN_ABOVE).all(axis=0)] = np.nan
    return marked


@contextmanager
def _format_of(path: Path) -> Iterator[ModuleType]:
    """Yield the module for a file's format, and turn its ValueError or OSError into a UserError."""
    try:
        with path.open("rb") as file:
            start = file.read(8)
        # If no magic bytes match, the extension's reader gives the most useful error.
        by_extension = FORMATS.get(path.suffix.lower(), flo)
        yield next(
            (each for each in FORMATS.values() if start.startswith(each.MAGIC)), by_extension
        )
    except OSError as error:
        raise UserError(f"{path}: {str(error.strerror).lower()}") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
