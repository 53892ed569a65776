"""Computes per-class detection scores with pycocotools."""

import hashlib
import io
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, field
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


class ClassMatches(NamedTuple):
    """The D detections of one class in all images, the best first, and how they were matched.

    `image` holds positions among the N images, and `objects` each image's number of objects.
    `is_hit` and `is_ignored` are 10×D, with a row for each IoU threshold.
    """

    image: np.ndarray
    score: np.ndarray
    is_hit: np.ndarray
    is_ignored: np.ndarray
    is_within_cap: np.ndarray
    objects: np.ndarray


@dataclass(frozen=True)
class ClassScores:
    """The detection scores of one class, and its number of ground-truth objects.

    Precision and recall are at an IoU of 0.5, over the detections that reach the display threshold.
    `AP50` and `AP` count at most --ap_detections detections per image; `uncapped_*` count all.
    `precisions` is the curve behind `AP50`, at 101 recalls from 0 to 1.
    """

    objects: int
    precision: float
    recall: float
    AP50: float
    AP: float
    uncapped_AP50: float
    uncapped_AP: float
    precisions: np.ndarray = field(compare=False)
    matches: ClassMatches = field(compare=False)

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
        matches = _collect_matches(coco.evalImgs[start : start + len(results)], cap)
        num_objects = int(matches.objects.sum())
        hits = matches.is_hit[0][(matches.score >= display_threshold) & ~matches.is_ignored[0]]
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
            precisions=coco.eval["precision"][0, :, index, 0, 0],
            matches=matches,
        )
        yield label, scores


def _collect_matches(images: list[Any], cap: int) -> ClassMatches:
    """Join pycocotools' results for one class. It ignores detections that match a crowd region."""
    present = {position: image for position, image in enumerate(images) if image}
    sizes = [len(image["dtScores"]) for image in present.values()]
    scores = np.concatenate([image["dtScores"] for image in present.values()])
    is_ignored = np.hstack([image["dtIgnore"] for image in present.values()]).astype(bool)
    is_matched = np.hstack([image["dtMatches"] for image in present.values()]) > 0
    order = np.argsort(-scores, kind="stable")
    return ClassMatches(
        image=np.repeat([*present], sizes)[order],
        score=scores[order],
        is_hit=(is_matched & ~is_ignored)[:, order],
        is_ignored=is_ignored[:, order],
        is_within_cap=np.concatenate([np.arange(size) < cap for size in sizes])[order],
        objects=np.array([(each["gtIgnore"] == 0).sum() if each else 0 for each in images]),
    )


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
