"""The base class of the classification datasets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

TRAINING, INFERENCE = "training_dataset", "inference_dataset"


class ClassificationDataset(Dataset[tuple[Any, int | None]]):
    """Images with class labels. A subclass lists the labels and implements `load_image`.

    Args:
        classes: The class names. If empty, the images are unlabelled.
        labels: Each image's index into `classes`.
    """

    def __init__(self, classes: Sequence[str], labels: Sequence[int] | np.ndarray) -> None:
        self.classes, self.labels = list(classes), np.asarray(labels, np.int64)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, int | None]:
        label = int(self.labels[index])
        return self.picture(index), label if self.classes else None

    def load_image(self, index: int) -> Any:
        """Return one image, as a Pillow image or a uint8 array."""
        raise NotImplementedError

    def picture(self, index: int) -> Any:
        """Call `load_image`. This old name is kept, so that subclasses that override it work."""
        return self.load_image(index)

    def renumber(self, classes: Sequence[str]) -> None:
        """Turn the labels into indices into `classes`, which may add or reorder class names."""
        index_of = {name: index for index, name in enumerate(classes)}
        self.labels = np.array([index_of[name] for name in self.classes])[self.labels]
        self.classes = list(classes)
