"""Spring's .flo5: an HDF5 file with one H×W×2 dataset called `flow`."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from runner import UserError, atomic_write
from runner_flow.formats.headers import check_size

MAGIC = b"\x89HDF"


def size(path: Path) -> tuple[int, int]:
    with _open(path) as stored:
        return stored.shape[0], stored.shape[1]


def read(path: Path) -> np.ndarray:
    with _open(path) as stored:
        return np.asarray(stored[()])


def write(path: Path, field: np.ndarray) -> None:
    contents = io.BytesIO()
    with _h5py(path).File(contents, "w") as container:
        container.create_dataset("flow", data=field, compression="gzip", compression_opts=5)
    with atomic_write(path) as file:
        file.write(contents.getbuffer())


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    h5py = _h5py(path)
    try:
        with h5py.File(path, "r", locking=False) as container:
            is_local = isinstance(container.get("flow", getlink=True), h5py.HardLink)
            stored = container["flow"] if is_local else None
            # HDF5 can keep a dataset's bytes in any other file on the machine.
            if not isinstance(stored, h5py.Dataset) or stored.external or stored.is_virtual:
                raise ValueError("it has no dataset `flow` of its own")
            if stored.dtype.kind != "f" or stored.ndim != 3 or stored.shape[2] != 2:
                raise ValueError(f"it holds {stored.dtype} of {stored.shape}, not floats of H×W×2")
            check_size(*stored.shape[:2])
            yield stored
    except (OSError, KeyError, RuntimeError, TypeError):
        raise ValueError("not an HDF5 file, or truncated or damaged") from None


def _h5py(path: Path) -> Any:
    try:
        import h5py
    except ImportError:
        raise UserError(f"{path}: .flo5 files need h5py; run `pip install h5py`") from None
    return h5py
