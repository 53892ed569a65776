"""Classification metrics, computed from B×classes logits."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

import numpy as np
from torch import Tensor

from runner_classify.viz import draw_confusion


def in_top_k(logits: Tensor, target: Tensor, k: int) -> Tensor:
    """Tell for each image whether its true class is among the `k` most likely. NaN is wrong."""
    top_k = logits.topk(min(k, logits.shape[1])).indices
    return (top_k == target[:, None]).any(1) & ~logits.isnan().any(1)


class Top1:
    """Top-1 accuracy, in percent."""

    higher_is_better = True
    _k = 1

    def __init__(self) -> None:
        self._correct = self._count = 0

    def update(self, prediction: Tensor, target: Tensor) -> None:
        self._correct += int(in_top_k(prediction, target, self._k).sum())
        self._count += len(target)

    def merge(self, other: Self) -> None:
        self._correct += other._correct
        self._count += other._count

    def compute(self) -> float | None:
        return 100 * self._correct / self._count if self._count else None


class Top5(Top1):
    """Top-5 accuracy, in percent."""

    _k = 5


class Confusion:
    """The confusion matrix, logged as an image in TensorBoard. This metric has no numeric value."""

    higher_is_better = None

    def __init__(self, classes: Sequence[str] | None = None) -> None:
        self.classes = classes
        #: Counts by (true, predicted) class. A dense matrix would be 3.8 GB for ImageNet-21k.
        self.counts: Counter[tuple[int, int]] = Counter()

    def update(self, prediction: Tensor, target: Tensor) -> None:
        self.counts.update(zip(target.tolist(), prediction.argmax(1).tolist(), strict=True))

    def merge(self, other: Self) -> None:
        self.counts += other.counts

    def compute(self) -> None: ...

    def draw_images(self) -> dict[str, np.ndarray]:
        if not self.counts:
            return {}
        return {"confusion": draw_confusion(self.counts, self.classes)}


METRICS = {"top1": Top1, "top5": Top5, "confusion": Confusion}
