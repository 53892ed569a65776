"""The report that `--evaluate` writes for classification."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from runner import Batch, write_image, write_table
from runner_classify.metrics import Confusion
from runner_classify.viz import class_name


class ClassReport:
    """Writes classes.csv, with the accuracy of each class, and the confusion matrix."""

    def __init__(self, classes: Sequence[str] | None) -> None:
        self._confusion = Confusion(classes)

    def update(self, prediction: Tensor, batch: Batch) -> None:
        self._confusion.update(prediction, batch.target)

    def merge(self, other: Self) -> None:
        self._confusion.merge(other._confusion)

    def scores(self) -> dict[str, float]:
        return {}

    def finish(self, folder: Path, dataset: Any) -> None:
        by_class: dict[int, Counter[int]] = defaultdict(Counter)
        for (true, predicted), count in sorted(self._confusion.counts.items()):
            by_class[true][predicted] = count
        rows: list[Sequence[Any]] = [("index", "class", "pictures", "top1", "most_taken_for")]
        classes = self._confusion.classes
        for true, counts in by_class.items():
            mistakes = [predicted for predicted, _ in counts.most_common() if predicted != true]
            confused_with = class_name(mistakes[0], classes) if mistakes else ""
            accuracy = round(100 * counts[true] / counts.total(), 2)
            rows.append((true, class_name(true, classes), counts.total(), accuracy, confused_with))
        write_table(folder / "classes.csv", rows)
        for name, image in self._confusion.draw_images().items():
            write_image(folder / f"{name}.png", image)
