"""NumPy's .npy, written as H×W×2. Reading also accepts 2×H×W, and a leading batch of one."""

import tokenize
import warnings
from pathlib import Path

import numpy as np

from runner import atomic_write, warn
from runner_flow.formats.headers import check_size

MAGIC = b"\x93NUMPY"


def size(path: Path) -> tuple[int, int]:
    height, width, _ = read(path).shape
    return height, width


def read(path: Path) -> np.ndarray:
    try:
        with warnings.catch_warnings(action="ignore"):
            array: np.ndarray = np.lib.format.open_memmap(path, "r")  # This never unpickles.
    except (ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError):
        raise ValueError("not an .npy file of numbers, or truncated or damaged") from None
    stored = array.shape
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    if array.dtype.kind not in "fi" or array.ndim != 3 or 2 not in array.shape[::2]:
        raise ValueError(
            f"it holds {array.dtype} of {stored}, but flow is floats of H×W×2 or 2×H×W"
        )
    if array.shape[::2] == (2, 2):
        warn(f"an .npy array of {stored} may be H×W×2 or 2×H×W; it is read as H×W×2")
    field = array if array.shape[2] == 2 else array.transpose(1, 2, 0)
    check_size(*field.shape[:2])
    return field


def write(path: Path, field: np.ndarray) -> None:
    with atomic_write(path) as file:
        np.save(file, np.ascontiguousarray(field))


def write_array(path: Path, values: np.ndarray) -> None:
    """Write an array of any shape as a .npy file."""
    with atomic_write(path) as file:
        np.save(file, values)
