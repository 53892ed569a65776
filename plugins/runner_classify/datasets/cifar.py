"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), from their binary files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from runner import MissingData, UserError
from runner_classify.datasets.base import TRAINING, ClassificationDataset

CIFAR_DEFAULTS = {"image_size": 32, "crop": "padded", "centre_share": 1.0}
Split = Literal["train", "test"]
_PIXELS = 3 * 32 * 32
_LARGEST_FILE = 2**30
_TEN = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


class _Cifar(ClassificationDataset):
    """A record is its label or labels, a byte each, then 1,024 bytes of red, green and blue."""

    task_defaults: ClassVar[Mapping[str, Any]] = CIFAR_DEFAULTS

    def _read(
        self, paths: Sequence[Path], label_bytes: int, label: int, classes: Sequence[str]
    ) -> None:
        records = [_records(path, label_bytes + _PIXELS) for path in paths]
        for path, each in zip(paths, records, strict=True):
            if (highest := each[:, label].max()) >= len(classes):
                raise UserError(f"{path} has the label {highest}, of {len(classes)} classes")
        joined = np.concatenate(records)
        self._pixels = joined[:, label_bytes:].reshape(-1, 3, 32, 32)
        ClassificationDataset.__init__(self, classes, joined[:, label])

    def picture(self, index: int) -> np.ndarray:
        return np.asarray(self._pixels[index]).transpose(1, 2, 0)


class CIFAR10(_Cifar):
    """32×32 pictures of ten classes.

    Args:
        root: The folder with data_batch_1.bin and test_batch.bin, or the one above it.
        split: By default train for training, and otherwise test.
    """

    def __init__(
        self,
        root: Path = Path("cifar-10-batches-bin"),
        split: Split | None = None,
        slot: str = TRAINING,
    ) -> None:
        trains = split == "train" if split else slot == TRAINING
        names = [f"data_batch_{n}.bin" for n in range(1, 6)] if trains else ["test_batch.bin"]
        folder = _folder_of(Path(root), "cifar-10-batches-bin", names[0])
        self._read([folder / name for name in names], 1, 0, _TEN)
        self.covers = (f"CIFAR-10/{'train' if trains else 'test'}",)
        self.whole_length = 50_000 if trains else 10_000


class CIFAR100(_Cifar):
    """32×32 pictures of a hundred classes.

    Args:
        root: The folder with train.bin and test.bin, or the one above it.
        split: By default train for training, and otherwise test.
        coarse: Take the twenty groups of five as the classes.
    """

    def __init__(
        self,
        root: Path = Path("cifar-100-binary"),
        split: Split | None = None,
        coarse: bool = False,
        slot: str = TRAINING,
    ) -> None:
        part = split or ("train" if slot == TRAINING else "test")
        folder = _folder_of(Path(root), "cifar-100-binary", f"{part}.bin")
        listing, count = ("coarse", 20) if coarse else ("fine", 100)
        names = _names(folder / f"{listing}_label_names.txt", count)
        self._read([folder / f"{part}.bin"], 2, 0 if coarse else 1, names)
        self.covers = (f"CIFAR-100/{part}",)
        self.whole_length = 50_000 if part == "train" else 10_000


def _folder_of(root: Path, usual: str, file: str) -> Path:
    if not root.exists():
        raise MissingData(f"{root} does not exist", parameter="root")
    for folder in (root, root / usual):
        if (folder / file).is_file():
            return folder
    raise UserError(
        f"found no {file} in {root}; unpack the binary version (the Python one is pickled, and "
        "could run code), or read a folder of pictures with ImageFolder",
        parameter="root",
    )


def _contents(path: Path) -> bytes:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise UserError(f"{path} is over the limit of {_LARGEST_FILE // 2**30} GiB")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {str(error.strerror).lower()}") from None


def _records(path: Path, length: int) -> np.ndarray:
    contents = _contents(path)
    if not contents or len(contents) % length:
        raise UserError(
            f"{path} is truncated or of another set: its {len(contents):,} bytes are not whole "
            f"records of {length:,}"
        )
    return np.frombuffer(contents, np.uint8).reshape(-1, length)


def _names(path: Path, count: int) -> list[str]:
    names = _contents(path).decode("utf-8-sig", "replace").split()
    if len(names) != count:
        raise UserError(f"{path} is to hold {count} names in UTF-8, and has {len(names):,}")
    return names
