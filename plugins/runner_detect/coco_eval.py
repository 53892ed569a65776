"""Computes per-class detection scores with pycocotools."""

import hashlib
import io
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from runner import import_extra
from runner_detect.targets import CLASS, CROWD

#: COCO's AP counts at most this many detections of a class in one image.
COCO_MAX_DETECTIONS = 100


class ImageResult(NamedTuple):
    """One image's detections and ground truth, with boxes in the original image's pixels.

    `detections` is N×6: box, score and class. `objects` is M×6: box, class and crowd flag.
    """

    detections: np.ndarray
    objects: np.ndarray


@dataclass(frozen=True)
class ClassScores:
    """The detection scores of one class, and its number of ground-truth objects.

    Precision and recall are at an IoU of 0.5, over the detections that reach the display threshold.
    `AP50` and `AP` count at most --ap_detections detections per image; `uncapped_*` count all.
    """

    objects: int
    precision: float
    recall: float
    AP50: float
    AP: float
    uncapped_AP50: float
    uncapped_AP: float

    @property
    def F1(self) -> float:
        total = self.precision + self.recall
        return 2 * self.precision * self.recall / total if total else 0.0


_cache: dict[bytes, dict[int, ClassScores]] = {}


def score_classes(
    results: Mapping[int, ImageResult], display_threshold: float, cap: int = COCO_MAX_DETECTIONS
) -> dict[int, ClassScores]:
    """Compute precision, recall and AP for each class that has ground-truth objects.

    The latest result is cached, since every detection metric asks for the same scores.
    """
    ordered = [results[index] for index in sorted(results)]
    digest = hashlib.sha256(repr((display_threshold, cap)).encode())
    for rows in chain.from_iterable(ordered):
        digest.update(len(rows).to_bytes(8) + rows.tobytes())
    key = digest.digest()
    if key not in _cache:
        _cache.clear()
        _cache[key] = dict(_evaluate(ordered, display_threshold, cap))
    return _cache[key]


def _evaluate(
    results: list[ImageResult], display_threshold: float, cap: int
) -> Iterator[tuple[int, ClassScores]]:
    classes = sorted({int(row[CLASS]) for r in results for row in r.objects if not row[CROWD]})
    if not classes:
        return
    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        truth = _to_coco([r.objects for r in results], classes, ("category_id", "iscrowd"))
        detections = _to_coco([r.detections for r in results], classes, ("score", "category_id"))
        coco = import_extra("pycocotools.cocoeval", "detect").COCOeval(truth, detections, "bbox")
        coco.params.areaRng = coco.params.areaRng[:1]
        coco.params.maxDets = [cap, max(cap + 1, *(len(r.detections) for r in results))]
        coco.evaluate()
        coco.accumulate()
    for index, label in enumerate(classes):
        start = index * len(results)
        images = [image for image in coco.evalImgs[start : start + len(results)] if image]
        num_objects = sum(int((image["gtIgnore"] == 0).sum()) for image in images)
        hits = np.concatenate([_true_positives(image, display_threshold) for image in images])
        # Both arrays hold one AP for each IoU threshold, from 0.5 to 0.95.
        capped, uncapped = coco.eval["precision"][:, :, index, 0].mean(1).T
        scores = ClassScores(
            objects=num_objects,
            precision=float(hits.sum() / max(len(hits), 1)),
            recall=float(hits.sum() / num_objects),
            AP50=float(capped[0]),
            AP=float(capped.mean()),
            uncapped_AP50=float(uncapped[0]),
            uncapped_AP=float(uncapped.mean()),
        )
        yield label, scores


def _true_positives(image: Mapping[str, Any], threshold: float) -> np.ndarray:
    """Return a boolean for each of an image's detections: True if it matches an object at IoU 0.5.

    Detections that score below `threshold` or match a crowd region are left out.
    """
    counted = (np.array(image["dtScores"]) >= threshold) & ~image["dtIgnore"][0].astype(bool)
    return np.asarray(image["dtMatches"][0][counted] > 0)


def _to_coco(images: list[np.ndarray], classes: list[int], fields: tuple[str, str]) -> Any:
    """Build a pycocotools dataset. `fields` names the two columns after each row's box."""
    annotations: list[dict[str, Any]] = []
    wanted = set(classes)
    for image_id, rows in enumerate(images):
        for left, top, right, bottom, *values in rows.tolist():
            entry = dict(zip(fields, values, strict=True))
            if entry["category_id"] in wanted:
                width, height = right - left, bottom - top
                entry |= {"bbox": [left, top, width, height], "area": width * height}
                # Ids start at 1, since pycocotools uses 0 for "no match".
                annotations.append(entry | {"image_id": image_id, "id": len(annotations) + 1})
    coco = import_extra("pycocotools.coco", "detect").COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in range(len(images))],
        "categories": [{"id": label} for label in classes],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco
