"""The base class of the file-based detection datasets, and helpers that find their splits."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.data import Dataset

from runner import ImageReader, MissingData
from runner_detect.targets import CLASS, CROWD

TRAINING, INFERENCE = "training_dataset", "inference_dataset"
#: Patterns for the names of a dataset's splits.
_SPLITS = {"training": "train(ing)?", "validation": "val|valid|validation", "test": "test(ing)?"}


class DetectionDataset(Dataset[tuple[Image.Image, np.ndarray | None]]):
    """Base class for image files with boxes. A subclass lists both, and implements `__getitem__`.

    Args:
        paths: The image files.
        classes: The class names.
        objects: An N×6 array for each image: box, class, and 1 for a crowd.
    """

    _image_reader = ImageReader()

    def __init__(
        self, paths: Sequence[Path], classes: Sequence[str], objects: Sequence[np.ndarray]
    ) -> None:
        self.classes = list(classes)
        # Arrays, unlike Python lists, are not copied into each DataLoader worker's memory.
        absolute = [os.path.abspath(path) for path in paths]  # noqa: PTH100 (it must keep links)
        self._root = Path(os.path.commonpath([os.path.dirname(p) for p in absolute]))  # noqa: PTH120
        prefix_length = len(os.fspath(self._root).rstrip(os.sep)) + 1
        self._files = np.array([os.fsencode(path[prefix_length:]) for path in absolute])
        self._starts = np.cumsum([0, *map(len, objects)])
        self._objects = np.concatenate([np.zeros((0, 6)), *objects], dtype=np.float32)
        # The paths are hashed for privacy, since checkpoints store `covers` and get shared.
        listing = os.fsencode(self._root.resolve()) + self._files.tobytes()
        self.covers = (f"pictures {hashlib.sha256(listing).hexdigest()[:12]}",)

    def __len__(self) -> int:
        return len(self._files)

    def file_name(self, index: int) -> str:
        """Return an image's path relative to the folder that holds all images."""
        return os.fsdecode(self._files[index]).replace(os.sep, "/")

    def path(self, index: int) -> Path:
        return self._root / self.file_name(index)

    def source_file(self, index: int) -> Path:
        return self.path(index)

    def use_reader(self, reader: ImageReader) -> None:
        self._image_reader = reader

    def objects(self, index: int) -> np.ndarray:
        """Return a copy of an image's N×6 objects: box, class and crowd flag."""
        index = range(len(self))[index]  # raises IndexError, and resolves negative indices
        return self._objects[self._starts[index] : self._starts[index + 1]].copy()

    def labels(self, index: int) -> np.ndarray:
        """Return the classes of an image's objects, without crowds."""
        objects = self.objects(index)
        return objects[objects[:, CROWD] == 0, CLASS]

    def renumber(self, indices: Sequence[int]) -> None:
        """Map the labels to the run's classes: label n becomes `indices[n]`."""
        self._objects[:, CLASS] = np.asarray(indices)[self._objects[:, CLASS].astype(int)]


def require_root(root: Path | None) -> Path:
    """Return `root` as a path, or raise `MissingData` if it is not given or does not exist."""
    if root is None:
        raise MissingData("name the data's folder or file", parameter="root")
    if not Path(root).exists():
        raise MissingData(f"{root} does not exist", parameter="root")
    return Path(root)


def group_by_split(paths: Sequence[Path], names: Sequence[str]) -> dict[str, list[Path]]:
    """Group paths into "training" and "validation" by their `names`. Empty splits are left out.

    A test split is used for validation if there is no validation split.
    """
    found = {
        split: [
            path
            for path, name in zip(paths, names, strict=True)
            if re.fullmatch(rf"(.*[_.-])?({pattern})[_-]?\d*", name, re.IGNORECASE)
        ]
        for split, pattern in _SPLITS.items()
    }
    splits = {"training": found["training"], "validation": found["validation"] or found["test"]}
    return {split: members for split, members in splits.items() if members}
