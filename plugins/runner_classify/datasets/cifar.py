"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), from their binary files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from runner import MissingData, UserError
from runner_classify.datasets.base import TRAINING, ClassificationDataset

#: Default values of the task's flags for 32×32 images.
CIFAR_DEFAULTS = {"image_size": 32, "crop": "padded", "crop_pct": 1.0}
Split = Literal["train", "test"]
_PIXELS = 3 * 32 * 32
_MAX_FILE_SIZE = 2**30
_CIFAR10_CLASSES = (
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
)


class _Cifar(ClassificationDataset):
    """Base class that reads CIFAR's binary files.

    A record is one byte for each label, then 1,024 bytes each of red, green and blue.
    """

    task_defaults: ClassVar[Mapping[str, Any]] = CIFAR_DEFAULTS

    def _read(
        self, paths: Sequence[Path], label_bytes: int, label_column: int, classes: Sequence[str]
    ) -> None:
        records = [_read_records(path, label_bytes + _PIXELS) for path in paths]
        for path, rows in zip(paths, records, strict=True):
            if (highest := rows[:, label_column].max()) >= len(classes):
                raise UserError(f"{path} has the label {highest}, but only {len(classes)} classes")
        joined = np.concatenate(records)
        self._pixels = joined[:, label_bytes:].reshape(-1, 3, 32, 32)
        ClassificationDataset.__init__(self, classes, joined[:, label_column])

    def load_image(self, index: int) -> np.ndarray:
        return np.asarray(self._pixels[index]).transpose(1, 2, 0)


class CIFAR10(_Cifar):
    """CIFAR-10: 32×32 images in 10 classes.

    Args:
        root: The folder with data_batch_1.bin and test_batch.bin, or its parent.
        split: The split to read. By default train for training, and test otherwise.
    """

    def __init__(
        self,
        root: Path = Path("cifar-10-batches-bin"),
        split: Split | None = None,
        slot: str = TRAINING,
    ) -> None:
        is_training = split == "train" if split else slot == TRAINING
        names = [f"data_batch_{n}.bin" for n in range(1, 6)] if is_training else ["test_batch.bin"]
        folder = _find_folder(Path(root), "cifar-10-batches-bin", names[0])
        self._read([folder / name for name in names], 1, 0, _CIFAR10_CLASSES)
        self.covers = (f"CIFAR-10/{'train' if is_training else 'test'}",)
        self.whole_length = 50_000 if is_training else 10_000


class CIFAR100(_Cifar):
    """CIFAR-100: 32×32 images in 100 classes.

    Args:
        root: The folder with train.bin and test.bin, or its parent.
        split: The split to read. By default train for training, and test otherwise.
        coarse: Use the 20 superclasses as the classes.
    """

    def __init__(
        self,
        root: Path = Path("cifar-100-binary"),
        split: Split | None = None,
        coarse: bool = False,
        slot: str = TRAINING,
    ) -> None:
        split = split or ("train" if slot == TRAINING else "test")
        folder = _find_folder(Path(root), "cifar-100-binary", f"{split}.bin")
        level, count = ("coarse", 20) if coarse else ("fine", 100)
        names = _read_names(folder / f"{level}_label_names.txt", count)
        self._read([folder / f"{split}.bin"], 2, 0 if coarse else 1, names)
        self.covers = (f"CIFAR-100/{split}",)
        self.whole_length = 50_000 if split == "train" else 10_000


def _find_folder(root: Path, subfolder: str, file: str) -> Path:
    if not root.exists():
        raise MissingData(f"{root} does not exist", parameter="root")
    for folder in (root, root / subfolder):
        if (folder / file).is_file():
            return folder
    raise UserError(
        f"found no {file} in {root}; unpack the binary version (the Python one is pickled, and "
        "could run code), or read a folder of images with ImageFolder",
        parameter="root",
    )


def _read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > _MAX_FILE_SIZE:
            raise UserError(f"{path} is over the limit of {_MAX_FILE_SIZE // 2**30} GiB")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {str(error.strerror).lower()}") from None


def _read_records(path: Path, length: int) -> np.ndarray:
    contents = _read_bytes(path)
    if not contents or len(contents) % length:
        raise UserError(
            f"{path} is truncated or from another dataset: its {len(contents):,} bytes are not "
            f"whole records of {length:,}"
        )
    return np.frombuffer(contents, np.uint8).reshape(-1, length)


def _read_names(path: Path, count: int) -> list[str]:
    names = _read_bytes(path).decode("utf-8-sig", "replace").split()
    if len(names) != count:
        raise UserError(f"{path} must hold {count} names in UTF-8, but has {len(names):,}")
    return names
