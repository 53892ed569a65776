"""A compact format: flow rounded to 1/36 px, as differences along each row, in a NumPy .npz.

Without runner, `file["differences"].cumsum(-1) * file["step"]` is the 2×H×W flow. If some of it is
unknown, `file["known"]` is an H×W mask.
"""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from runner import atomic_write
from runner_flow.formats.headers import check_size

MAGIC = b"PK\x03\x04"
#: Rounding to this step moves a vector by under 0.02 px.
_STEP = 1 / 36


def size(path: Path) -> tuple[int, int]:
    with _opened(path) as archive:
        return _stored_size(archive)


def holds_other_arrays(path: Path) -> bool:
    """Return whether the file is a sound .npz that is not flow in this format."""
    with suppress(OSError, ValueError), _opened(path) as archive:
        return "differences.npy" not in archive.namelist()
    return False


def read(path: Path) -> np.ndarray:
    with _opened(path) as archive:
        height, width = _stored_size(archive)
        flow = _load(archive, "differences", (2, height, width)).cumsum(-1, dtype=np.int64)
        flow = flow * float(_load(archive, "step", ()))
        if "known.npy" in archive.namelist():
            flow[:, _load(archive, "known", (height, width)) == 0] = np.nan
    return flow.transpose(1, 2, 0)


def write(path: Path, field: np.ndarray) -> None:
    known = np.isfinite(field[..., 0])
    steps = np.rint(np.nan_to_num(field.transpose(2, 0, 1)) / np.float64(_STEP)).astype(np.int64)
    differences = np.diff(steps, prepend=0)
    smallest_type = np.min_scalar_type(-int(np.abs(differences).max()) - 1)
    arrays = {"differences": differences.astype(smallest_type, order="C"), "step": np.array(_STEP)}
    if not known.all():
        arrays["known"] = known
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            entry = zipfile.ZipInfo(f"{name}.npy")  # It has no date, so files can be compared.
            entry.compress_type = zipfile.ZIP_BZIP2
            with archive.open(entry, "w") as member:
                np.save(member, array)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        except ValueError:
            raise
        except KeyError:
            raise ValueError("an .npz of flow holds the arrays differences and step") from None
        except Exception:  # The decompressors and NumPy's header parser raise many classes.
            raise ValueError("not an .npz file, or truncated or damaged") from None


def _stored_size(archive: zipfile.ZipFile) -> tuple[int, int]:
    shape = _shape(archive, "differences")
    if len(shape) != 3 or shape[0] != 2:
        raise ValueError(f"its differences are {shape}, not 2×H×W")
    check_size(*shape[1:])
    return shape[1], shape[2]


def _shape(archive: zipfile.ZipFile, name: str) -> tuple[int, ...]:
    with archive.open(f"{name}.npy") as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
    if dtype.kind not in ("f" if name == "step" else "biu"):
        raise ValueError(f"its array {name} has the wrong type, {dtype}")
    return tuple(shape)


def _load(archive: zipfile.ZipFile, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Read an array, after checking its shape: a small file could claim a huge one."""
    if _shape(archive, name) != shape:
        raise ValueError(f"its array {name} has the wrong shape")
    with archive.open(f"{name}.npy") as member:
        return np.lib.format.read_array(member)
