"""Detection metrics, from 0 to 1. Each is a mean over the classes that have objects."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, Self

import numpy as np
from torch import Tensor

from runner import Batch, renamed, warn
from runner_detect.classes import SINGLE_CLASS
from runner_detect.coco_eval import COCO_MAX_DETECTIONS, ClassScores, ImageResult, score_classes
from runner_detect.targets import CROWD, unpad_objects
from runner_detect.transforms import to_original_pixels
from runner_detect.viz import draw_class_scores

FITNESS_WEIGHTS = (0.0, 0.01, 0.99, 0.0, 0.0)
#: A warning is given if the --ap_detections limit lowers mAP50 by at least this much.
_CAP_TOLERANCE = 0.001


@renamed(shown_score="display_threshold")
class DetectionMetric:
    """Base class of the detection metrics: the mean over classes of one `ClassScores` field."""

    higher_is_better: bool | None = None
    _field = ""

    def __init__(
        self,
        classes: Sequence[str] | None = None,
        display_threshold: float = 0.25,
        fitness_weights: Sequence[float] = FITNESS_WEIGHTS,
        single_class: bool = False,
        ap_detections: int = COCO_MAX_DETECTIONS,
    ) -> None:
        self.classes = SINGLE_CLASS if single_class else classes
        self._display_threshold, self._weights = display_threshold, fitness_weights
        self._cap = ap_detections
        self._results: dict[int, ImageResult] = {}

    def update(self, prediction: Tensor, batch: Batch) -> None:
        parts = prediction.cpu(), batch.target.cpu(), batch.extras["placement"].cpu()
        for index, rows, target, placement in zip(batch.indices, *parts, strict=True):
            detections, objects = rows[rows[:, 4] > 0], unpad_objects(target)
            is_full = len(detections) == len(rows)
            if is_full and len(detections) < (objects[:, CROWD] == 0).sum():
                warn(
                    f"an image has more objects than the {len(rows)} detections that are kept, "
                    "which lowers the scores; raise --max_detections"
                )
            self._results[index] = ImageResult(
                to_original_pixels(detections, placement).numpy(),
                to_original_pixels(objects, placement).numpy(),
            )

    def merge(self, other: Self) -> None:
        self._results |= other._results

    def by_class(self) -> dict[int, ClassScores]:
        """Return the scores of each class that has objects."""
        return score_classes(self._results, self._display_threshold, self._cap)

    def compute(self) -> float | None:
        scores = self.by_class().values()
        return fmean(map(self._class_score, scores)) if scores else None

    def feedback(self) -> dict[str, Any]:
        """Return each class's AP50, for `--weighted_sampling`."""
        return {"AP50": {label: scores.uncapped_AP50 for label, scores in self.by_class().items()}}

    def _class_score(self, scores: ClassScores) -> float:
        return float(getattr(scores, self._field))


class Fitness(DetectionMetric):
    """The mean of precision, recall, mAP50, mAP and F1, weighted by --fitness_weights."""

    higher_is_better = True

    def _class_score(self, scores: ClassScores) -> float:
        averages = scores.uncapped_AP50, scores.uncapped_AP
        return fmean((scores.precision, scores.recall, *averages, scores.F1), self._weights)


class _AveragePrecision(DetectionMetric):
    higher_is_better = True

    def compute(self) -> float | None:
        lost = [scores.uncapped_AP50 - scores.AP50 for scores in self.by_class().values()]
        if lost and fmean(lost) >= _CAP_TOLERANCE:
            warn(
                f"mAP counts only an image's {self._cap} best detections of a class (COCO counts "
                f"{COCO_MAX_DETECTIONS}), which lowers it on this data; --ap_detections counts more"
            )
        return super().compute()


class MeanAP50(_AveragePrecision):
    """Mean average precision at an IoU threshold of 0.5."""

    _field = "AP50"

    def draw_images(self) -> dict[str, np.ndarray]:
        scores = self.by_class()
        return {"AP by class": draw_class_scores(scores, self.classes)} if scores else {}


class MeanAP(_AveragePrecision):
    """Mean average precision over IoU thresholds from 0.5 to 0.95: COCO's main metric."""

    _field = "AP"


class Precision(DetectionMetric):
    """Precision at an IoU of 0.5, over the detections that reach --display_threshold."""

    _field = "precision"


class Recall(DetectionMetric):
    """Recall at an IoU of 0.5, over the detections that reach --display_threshold."""

    _field = "recall"


class F1(DetectionMetric):
    """The F1 score (the harmonic mean of precision and recall), averaged over the classes."""

    higher_is_better = True
    _field = "F1"


class DetectionScores(MeanAP50):
    """All six scores as one metric, with a best checkpoint only for the fitness."""

    def compute(self) -> Any:
        scores = {}
        for name, metric_class in METRICS.items():
            metric = metric_class()
            vars(metric).update(vars(self))
            scores[name] = metric.compute()
        return scores


METRICS = {
    "fitness": Fitness,
    "mAP50": MeanAP50,
    "mAP": MeanAP,
    "precision": Precision,
    "recall": Recall,
    "F1": F1,
}
