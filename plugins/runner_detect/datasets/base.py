import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.data import Dataset

from runner import MissingData
from runner_detect.targets import CLASS, CROWD

TRAINING, INFERENCE = "training_dataset", "inference_dataset"
#: How the parts of a set are called, the likelier first.
_PARTS = {"training": "train(ing)?", "validation": "val|valid|validation", "test": "test(ing)?"}


class DetectionDataset(Dataset[tuple[Image.Image, np.ndarray | None]]):
    """Picture files with objects. A dataset itself only lists those, and reads an item.

    Args:
        paths: The pictures.
        classes: Their names.
        objects: For each picture N×6: a box, its class, and whether it is a crowd.
    """

    def __init__(
        self, paths: Sequence[Path], classes: Sequence[str], objects: Sequence[np.ndarray]
    ) -> None:
        self.classes = list(classes)
        # A few arrays, since each worker would end up with its own copy of a million objects.
        places = [os.path.abspath(path) for path in paths]  # noqa: PTH100 (it must keep links)
        self._root = Path(os.path.commonpath([os.path.dirname(place) for place in places]))  # noqa: PTH120
        skipped = len(os.fspath(self._root).rstrip(os.sep)) + 1
        self._files = np.array([os.fsencode(place[skipped:]) for place in places])
        self._starts = np.cumsum([0, *map(len, objects)])
        self._objects = np.concatenate([np.zeros((0, 6)), *objects], dtype=np.float32)
        # A hash, since checkpoints keep this and are handed on.
        listing = os.fsencode(self._root.resolve()) + self._files.tobytes()
        self.covers = (f"pictures {hashlib.sha256(listing).hexdigest()[:12]}",)

    def __len__(self) -> int:
        return len(self._files)

    def file_name(self, index: int) -> str:
        """From the folder that holds all of them."""
        return os.fsdecode(self._files[index]).replace(os.sep, "/")

    def path(self, index: int) -> Path:
        return self._root / self.file_name(index)

    def objects(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self._objects[self._starts[index] : self._starts[index + 1]].copy()

    def labels(self, index: int) -> np.ndarray:
        objects = self.objects(index)
        return objects[objects[:, CROWD] == 0, CLASS]

    def renumber(self, places: Sequence[int]) -> None:
        """Count as the run does, whose classes may be more, or in another order."""
        self._objects[:, CLASS] = np.asarray(places)[self._objects[:, CLASS].astype(int)]


def require_root(root: Path | None) -> Path:
    if root is None:
        raise MissingData("name the data's folder or file", parameter="root")
    if not Path(root).exists():
        raise MissingData(f"{root} does not exist", parameter="root")
    return Path(root)


def group_by_split(paths: Sequence[Path], names: Sequence[str]) -> dict[str, list[Path]]:
    """Paths by the part that their names tell: "training" or "validation", which may be a test."""
    found = {
        part: [
            path
            for path, name in zip(paths, names, strict=True)
            if re.fullmatch(rf"(.*[_.-])?({words})[_-]?\d*", name, re.IGNORECASE)
        ]
        for part, words in _PARTS.items()
    }
    parts = {"training": found["training"], "validation": found["validation"] or found["test"]}
    return {part: each for part, each in parts.items() if each}
