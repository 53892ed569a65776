"""A detector's mistakes in one image: its misses, its false alarms and its confused classes."""

from dataclasses import dataclass

import numpy as np

from runner import import_extra
from runner_detect.coco_eval import ImageResult
from runner_detect.targets import CLASS, CROWD

#: The class of a false alarm's truth, and of a missed object's prediction.
BACKGROUND = -1
_MIN_IOU = 0.5
_SCORE, _LABEL = 4, 5


@dataclass(frozen=True)
class Mistakes:
    """An image's detections and objects, sorted as precision and recall count them.

    Args:
        hits: The detections that match an object of their class.
        false_alarms: The other detections, except those in a crowd region of their class.
        misses: The objects that no detection matches.
    """

    hits: np.ndarray
    false_alarms: np.ndarray
    misses: np.ndarray

    def __len__(self) -> int:
        return len(self.false_alarms) + len(self.misses)

    def class_pairs(self) -> list[tuple[int, int]]:
        """List (true, predicted) classes. A false alarm on a missed object is one confusion."""
        pairs = [(int(label), int(label)) for label in self.hits[:, _LABEL]]
        matched = _match_greedily(_iou(self.false_alarms, self.misses))
        for alarm, miss in zip(self.false_alarms, matched, strict=True):
            true = BACKGROUND if miss is None else int(self.misses[miss, CLASS])
            pairs.append((true, int(alarm[_LABEL])))
        unmatched = [row for number, row in enumerate(self.misses) if number not in matched]
        return pairs + [(int(row[CLASS]), BACKGROUND) for row in unmatched]


def find_mistakes(result: ImageResult, threshold: float) -> Mistakes:
    """Match the detections that reach `threshold` to the objects, at an IoU of 0.5."""
    detections = result.detections[result.detections[:, _SCORE] >= threshold]
    detections = detections[np.argsort(-detections[:, _SCORE], kind="stable")]
    is_crowd = result.objects[:, CROWD] > 0
    overlaps = _iou(detections, result.objects)
    overlaps *= detections[:, _LABEL, None] == result.objects[None, :, CLASS]
    matched = _match_greedily(overlaps[:, ~is_crowd])
    is_hit = np.array([number is not None for number in matched], bool)
    is_in_crowd = (overlaps[:, is_crowd] >= _MIN_IOU).any(1)
    found = [number for number in matched if number is not None]
    misses = np.delete(result.objects[~is_crowd], found, axis=0)
    return Mistakes(detections[is_hit], detections[~is_hit & ~is_in_crowd], misses)


def _iou(detections: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Return COCO's D×N overlaps, which for a crowd are fractions of the detection's area."""
    if not (len(detections) and len(objects)):
        return np.zeros((len(detections), len(objects)))
    boxes = [np.c_[e[:, :2], e[:, 2:4].astype(float) - e[:, :2]] for e in (detections, objects)]
    crowds = objects[:, CROWD].astype(int).tolist()
    return np.asarray(import_extra("pycocotools.mask", "detect").iou(*boxes, crowds))


def _match_greedily(overlaps: np.ndarray) -> list[int | None]:
    """Give each row in turn the free column that it overlaps most, if that is enough."""
    is_free, matched = np.ones(overlaps.shape[1], bool), list[int | None]()
    for row in overlaps:
        free = row * is_free
        best = int(free.argmax()) if free.max(initial=0) >= _MIN_IOU else None
        if best is not None:
            is_free[best] = False
        matched.append(best)
    return matched
