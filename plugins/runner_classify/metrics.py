"""Scores of B×classes logits."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

import numpy as np
from torch import Tensor

from runner_classify.viz import draw_confusion_matrix


class Top1:
    """The percentage of pictures whose likeliest class is the true one."""

    higher_is_better = True
    _places = 1

    def __init__(self) -> None:
        self._right = self._count = 0

    def update(self, prediction: Tensor, target: Tensor) -> None:
        likeliest = prediction.topk(min(self._places, prediction.shape[1])).indices
        is_right = (likeliest == target[:, None]).any(1) & ~prediction.isnan().any(1)
        self._right += int(is_right.sum())
        self._count += len(target)

    def merge(self, other: Self) -> None:
        self._right += other._right
        self._count += other._count

    def compute(self) -> float | None:
        return 100 * self._right / self._count if self._count else None


class Top5(Top1):
    """The percentage whose true class is among the five likeliest."""

    _places = 5


class Confusion:
    """No score, but a picture in TensorBoard of which classes are taken for which."""

    higher_is_better = None

    def __init__(self, classes: Sequence[str] | None = None) -> None:
        self.classes = classes
        #: By true class and predicted class. A full table would be 3.8 GB for ImageNet-21k.
        self.counts: Counter[tuple[int, int]] = Counter()

    def update(self, prediction: Tensor, target: Tensor) -> None:
        self.counts.update(zip(target.tolist(), prediction.argmax(1).tolist(), strict=True))

    def merge(self, other: Self) -> None:
        self.counts += other.counts

    def compute(self) -> None: ...

    def draw_images(self) -> dict[str, np.ndarray]:
        return (
            {"confusion": draw_confusion_matrix(self.counts, self.classes)} if self.counts else {}
        )


METRICS = {"top1": Top1, "top5": Top5, "confusion": Confusion}
