"""COCO's evaluation, through pycocotools."""

import hashlib
import io
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from runner import import_extra
from runner_detect.targets import CLASS, CROWD

#: COCO's AP counts this many detections of a class in one picture.
COCO_MAX_DETECTIONS = 100


class ImageResult(NamedTuple):
    """One picture's N×6 detections and M×6 objects, in its own pixels."""

    found: np.ndarray
    truth: np.ndarray


@dataclass(frozen=True)
class ClassScores:
    """Precision and recall are at an IoU of 0.5, of the detections that reach the shown score.

    `AP50` and `AP` count a picture's best detections up to a cap; the others count all.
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
        both = self.precision + self.recall
        return 2 * self.precision * self.recall / both if both else 0.0


_latest: dict[bytes, dict[int, ClassScores]] = {}


def score(
    outcomes: Mapping[int, ImageResult], shown_score: float, cap: int = COCO_MAX_DETECTIONS
) -> dict[int, ClassScores]:
    """By class, for those that have objects. Each metric asks, so the last answer is kept."""
    ordered = [outcomes[index] for index in sorted(outcomes)]
    digest = hashlib.sha256(repr((shown_score, cap)).encode())
    for rows in (rows for outcome in ordered for rows in outcome):
        digest.update(len(rows).to_bytes(8) + rows.tobytes())
    if digest.digest() not in _latest:
        _latest.clear()
        _latest[digest.digest()] = dict(_evaluate(ordered, shown_score, cap))
    return _latest[digest.digest()]


def _evaluate(
    outcomes: list[ImageResult], shown_score: float, cap: int
) -> Iterator[tuple[int, ClassScores]]:
    classes = sorted({int(r[CLASS]) for each in outcomes for r in each.truth if not r[CROWD]})
    if not classes:
        return
    with redirect_stdout(io.StringIO()):  # it reports each step
        truth = _as_coco([each.truth for each in outcomes], classes, ("category_id", "iscrowd"))
        found = _as_coco([each.found for each in outcomes], classes, ("score", "category_id"))
        judge = import_extra("pycocotools.cocoeval", "detect").COCOeval(truth, found, "bbox")
        judge.params.areaRng = judge.params.areaRng[:1]
        judge.params.maxDets = [cap, max(cap + 1, *(len(each.found) for each in outcomes))]
        judge.evaluate()
        judge.accumulate()
    for place, number in enumerate(classes):
        pictures = [*filter(None, judge.evalImgs[place * len(outcomes) :][: len(outcomes)])]
        objects = sum(int((each["gtIgnore"] == 0).sum()) for each in pictures)
        hits = np.concatenate([_hits(each, shown_score) for each in pictures])
        capped, uncapped = judge.eval["precision"][:, :, place, 0].mean(1).T  # each by IoU
        shares = hits.sum() / max(len(hits), 1), hits.sum() / objects
        averages = capped[0], capped.mean(), uncapped[0], uncapped.mean()
        yield number, ClassScores(objects, *map(float, (*shares, *averages)))


def _hits(picture: Mapping[str, Any], shown_score: float) -> np.ndarray:
    """For each shown detection outside of crowds, whether it has found an object."""
    counts = (np.array(picture["dtScores"]) >= shown_score) & ~picture["dtIgnore"][0].astype(bool)
    return np.asarray(picture["dtMatches"][0][counts] > 0)


def _as_coco(pictures: list[np.ndarray], classes: list[int], fields: tuple[str, str]) -> Any:
    entries: list[dict[str, Any]] = []
    wanted = {*classes}
    for picture, rows in enumerate(pictures):
        for left, top, right, bottom, *values in rows.tolist():
            entry = dict(zip(fields, values, strict=True))
            if entry["category_id"] in wanted:
                width, height = right - left, bottom - top
                entry |= {"bbox": [left, top, width, height], "area": width * height}
                # From 1, since it takes an id of 0 for no match.
                entries.append(entry | {"image_id": picture, "id": len(entries) + 1})
    coco = import_extra("pycocotools.coco", "detect").COCO()
    images, categories = ([{"id": n} for n in ids] for ids in (range(len(pictures)), classes))
    coco.dataset = {"images": images, "categories": categories, "annotations": entries}
    coco.createIndex()
    return coco
