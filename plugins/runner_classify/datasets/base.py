from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

TRAINING, INFERENCE = "training_dataset", "inference_dataset"


class ClassificationDataset(Dataset[tuple[Any, int | None]]):
    """Pictures with classes. A dataset itself only lists those, and reads a picture.

    Args:
        classes: Their names. Without any, the pictures have no labels.
        labels: For each picture, the place of its class.
    """

    def __init__(self, classes: Sequence[str], labels: Sequence[int] | np.ndarray) -> None:
        self.classes, self.labels = list(classes), np.asarray(labels, np.int64)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, int | None]:
        label = int(self.labels[index])
        return self.picture(index), label if self.classes else None

    def picture(self, index: int) -> Any:
        raise NotImplementedError

    def renumber(self, classes: Sequence[str]) -> None:
        """Count as the run does, whose classes may be more, or in another order."""
        places = {name: place for place, name in enumerate(classes)}
        self.labels = np.array([places[name] for name in self.classes])[self.labels]
        self.classes = list(classes)
