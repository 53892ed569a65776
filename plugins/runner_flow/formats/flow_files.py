"""One pair of functions for every flow format."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np

from runner import UserError
from runner_flow.formats import flo, flo5, kitti, npy, pfm

#: Each has MAGIC, size(path), read(path) and write(path, field), where a field is H×W×2.
FORMATS = {".flo": flo, ".flo5": flo5, ".pfm": pfm, ".npy": npy, ".png": kitti}
_UNKNOWN_ABOVE = 1e9


def flow_size(path: str | Path) -> tuple[int, int]:
    """Height and width, from the header alone."""
    with _format_of(Path(path)) as file_format:
        height, width = file_format.size(Path(path))
        return height, width


def read_flow(path: str | Path) -> np.ndarray:
    """2×H×W float32, NaN where unknown. The file's first bytes tell its format."""
    with _format_of(Path(path)) as file_format:
        return _with_unknowns(file_format.read(Path(path)).transpose(2, 0, 1))


def write_flow(path: str | Path, flow: np.ndarray) -> None:
    """Save 2×H×W flow in the format of the path's extension, or else as .flo."""
    if flow.ndim != 3 or len(flow) != 2 or not flow.size:
        raise ValueError(f"flow must be 2×H×W, not {flow.shape}")
    file_format = FORMATS.get(Path(path).suffix.lower(), flo)
    file_format.write(Path(path), _with_unknowns(flow).transpose(1, 2, 0))


def _with_unknowns(flow: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        marked = np.array(flow, np.float32, order="C")
        marked[:, ~(np.abs(marked) <= _UNKNOWN_ABOVE).all(axis=0)] = np.nan
    return marked


@contextmanager
def _format_of(path: Path) -> Iterator[ModuleType]:
    """A format raises ValueError for what is wrong with a file."""
    try:
        with path.open("rb") as file:
            start = file.read(8)
        by_name = FORMATS.get(path.suffix.lower(), flo)  # which says best what the file lacks
        yield next((each for each in FORMATS.values() if start.startswith(each.MAGIC)), by_name)
    except OSError as error:
        raise UserError(f"{path}: {str(error.strerror).lower()}") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
