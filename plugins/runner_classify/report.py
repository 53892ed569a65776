"""The report that `--evaluate` writes for classification."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from runner import (
    Batch,
    SampleScores,
    VisionDatasetHooks,
    hooks_of,
    image_grid,
    write_image,
    write_table,
)
from runner_classify.metrics import Confusion, in_top_k
from runner_classify.viz import class_name, short_name

_GALLERY_SIZE, _GALLERY_COLUMNS = 24, 6


class _Mistake(NamedTuple):
    confidence: float
    true: int
    predicted: int
    image: np.ndarray


class ClassReport:
    """Writes each class's accuracy, the confusion matrix, and the most confident mistakes."""

    def __init__(self, classes: Sequence[str] | None) -> None:
        self._confusion = Confusion(classes)
        self._rows: dict[int, dict[str, float]] = {}
        self._mistakes: dict[int, _Mistake] = {}

    def update(self, prediction: Tensor, batch: Batch) -> None:
        self._confusion.update(prediction, batch.target)
        logits, targets = prediction.cpu(), batch.target.cpu()
        top1, top5 = (in_top_k(logits, targets, k).tolist() for k in (1, 5))
        probabilities = logits.float().softmax(1).nan_to_num(0)
        for row, (index, true) in enumerate(zip(batch.indices, targets.tolist(), strict=True)):
            self._rows[index] = {
                "true_probability": float(probabilities[row, true]),
                "top1": 100 * top1[row],
                "top5": 100 * top5[row],
            }
            if not top1[row] and _holds_images(batch.inputs):
                confidence, predicted = probabilities[row].max(0)
                image = batch.inputs[row].clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy()
                self._mistakes[index] = _Mistake(float(confidence), true, int(predicted), image)
        self._keep_most_confident(self._mistakes)

    def _keep_most_confident(self, mistakes: dict[int, _Mistake]) -> None:
        ranked = sorted(mistakes, key=lambda index: (-mistakes[index].confidence, index))
        self._mistakes = {index: mistakes[index] for index in ranked[:_GALLERY_SIZE]}

    def merge(self, other: Self) -> None:
        self._confusion.merge(other._confusion)
        self._rows |= other._rows
        self._keep_most_confident(self._mistakes | other._mistakes)

    def sample_scores(self) -> SampleScores:
        return SampleScores(self._rows, "true_probability", higher_is_better=True)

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
        if self._mistakes:
            write_image(folder / "mistakes.png", self._draw_gallery(dataset))

    def _draw_gallery(self, dataset: Any) -> np.ndarray:
        classes, cells = self._confusion.classes, []
        file_name = hooks_of(dataset, VisionDatasetHooks).file_name
        for index, (confidence, true, predicted, image) in self._mistakes.items():
            name = PurePath(str(file_name(index))).name if file_name else f"sample {index}"
            answer = f"{confidence:.0%} {short_name(predicted, classes)}"
            cells.append((f"{name}\ntrue: {short_name(true, classes)}\nmodel: {answer}", image))
        wrong = sum(not row["top1"] for row in self._rows.values())
        title = f"The most confident mistakes: {len(cells)} of {wrong:,}"
        return image_grid(cells, _GALLERY_COLUMNS, title)


def _holds_images(inputs: Any) -> bool:
    """Tell whether a batch can be drawn. A subclass of the task may have other inputs."""
    return isinstance(inputs, Tensor) and inputs.ndim == 4 and inputs.shape[1] in (1, 3)
