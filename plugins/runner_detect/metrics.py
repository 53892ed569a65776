"""Scores of detections, from 0 to 1. Each is a mean over the classes that have objects."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, Self

import numpy as np
from torch import Tensor

from runner import Batch, warn
from runner_detect.classes import SINGLE_CLASS
from runner_detect.coco_eval import COCO_MAX_DETECTIONS, ClassScores, ImageResult, score
from runner_detect.targets import CROWD, unpad_objects
from runner_detect.transforms import to_original_pixels
from runner_detect.viz import draw_class_scores

FITNESS_WEIGHTS = (0.0, 0.01, 0.99, 0.0, 0.0)
#: The cap on detections gets a warning if it costs this much AP.
_NOTICEABLE = 0.001


class DetectionMetric:
    higher_is_better: bool | None = None
    _field = ""

    def __init__(
        self,
        classes: Sequence[str] | None = None,
        shown_score: float = 0.25,
        fitness_weights: Sequence[float] = FITNESS_WEIGHTS,
        single_class: bool = False,
        ap_detections: int = COCO_MAX_DETECTIONS,
    ) -> None:
        self.classes = SINGLE_CLASS if single_class else classes
        self._shown_score, self._weights = shown_score, fitness_weights
        self._cap = ap_detections
        self._outcomes: dict[int, ImageResult] = {}

    def update(self, prediction: Tensor, batch: Batch) -> None:
        parts = (each.cpu() for each in (prediction, batch.target, batch.extras["placement"]))
        for index, found, target, placement in zip(batch.indices, *parts, strict=True):
            rows = found[found[:, 4] > 0], unpad_objects(target)
            if len(found) == len(rows[0]) < (rows[1][:, CROWD] == 0).sum():
                warn(
                    f"a picture has more objects than the {len(found)} detections that are kept, "
                    "which lowers the scores; raise --most_detections"
                )
            self._outcomes[index] = ImageResult(
                *(to_original_pixels(r, placement).numpy() for r in rows)
            )

    def merge(self, other: Self) -> None:
        self._outcomes |= other._outcomes

    def by_class(self) -> dict[int, ClassScores]:
        return score(self._outcomes, self._shown_score, self._cap)

    def compute(self) -> float | None:
        scores = self.by_class().values()
        return fmean(map(self._of_class, scores)) if scores else None

    def feedback(self) -> dict[str, Any]:
        return {"AP50": {number: each.uncapped_AP50 for number, each in self.by_class().items()}}

    def _of_class(self, scores: ClassScores) -> float:
        return float(getattr(scores, self._field))


class Fitness(DetectionMetric):
    """A mean of mAP50 and the other metrics, weighted by --fitness_weights."""

    higher_is_better = True

    def _of_class(self, scores: ClassScores) -> float:
        averages = scores.uncapped_AP50, scores.uncapped_AP
        return fmean((scores.precision, scores.recall, *averages, scores.F1), self._weights)


class _AveragePrecision(DetectionMetric):
    higher_is_better = True

    def compute(self) -> float | None:
        losses = [each.uncapped_AP50 - each.AP50 for each in self.by_class().values()]
        if losses and fmean(losses) >= _NOTICEABLE:
            warn(
                f"mAP counts only a picture's {self._cap} best detections of a class (COCO counts "
                f"{COCO_MAX_DETECTIONS}), which lowers it on this data; --ap_detections counts more"
            )
        return super().compute()


class MeanAP50(_AveragePrecision):
    """Average precision, where a box counts if its IoU with an object is 0.5 or more."""

    _field = "AP50"

    def draw_images(self) -> dict[str, np.ndarray]:
        scores = self.by_class()
        return {"AP by class": draw_class_scores(scores, self.classes)} if scores else {}


class MeanAP(_AveragePrecision):
    """The same, averaged over IoUs from 0.5 to 0.95: COCO's main score."""

    _field = "AP"


class Precision(DetectionMetric):
    """The share of the boxes that reach --shown_score that are right."""

    _field = "precision"


class Recall(DetectionMetric):
    """The share of the objects that those boxes find."""

    _field = "recall"


class F1(DetectionMetric):
    """The harmonic mean of a class's precision and recall."""

    higher_is_better = True
    _field = "F1"


METRICS = {
    "fitness": Fitness,
    "mAP50": MeanAP50,
    "mAP": MeanAP,
    "precision": Precision,
    "recall": Recall,
    "F1": F1,
}
