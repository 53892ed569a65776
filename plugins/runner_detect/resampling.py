"""Detection scores for a resampled set of images, for the intervals of `runner compare`.

mAP is not an average over images, so the report keeps each match, and AP is computed again.
"""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from runner import UserError, atomic_write
from runner_detect.coco_eval import ClassMatches

FILE = "matches.npz"
_RECALL_LEVELS = np.linspace(0, 1, 101)


def save_matches(
    folder: Path, matches: Sequence[ClassMatches], threshold: float, weights: Sequence[float]
) -> None:
    """Write each class's matches, with the display threshold and the fitness's weights."""
    arrays = {
        f"{n}.{name}": a for n, each in enumerate(matches) for name, a in each._asdict().items()
    }
    arrays |= {"settings": np.array([len(matches), threshold, *weights])}
    with atomic_write(folder / FILE) as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def load_resampler(folder: Path) -> Callable[[np.ndarray], Mapping[str, np.ndarray]] | None:
    """Return a function from R×images counts to R values of each score, if there are matches."""
    if not (folder / FILE).exists():
        return None
    try:
        with np.load(folder / FILE) as stored:
            count, threshold, *weights = stored["settings"].tolist()
            classes = [
                ClassMatches(*(stored[f"{number}.{name}"] for name in ClassMatches._fields))
                for number in range(int(count))
            ]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise UserError(f"{folder / FILE}: it is damaged; run --evaluate again") from None

    def resample(counts: np.ndarray) -> dict[str, np.ndarray]:
        by_class = [_class_scores(each, counts, threshold, weights) for each in classes]
        # As on the whole set, a class counts only if the drawn images have objects of it.
        present = np.array([counts @ each.objects > 0 for each in classes])
        with np.errstate(invalid="ignore"):
            return {
                label: (np.array([each[label] for each in by_class]) * present).sum(0)
                / present.sum(0)
                for label in by_class[0]
            }

    return resample if classes else None


def _class_scores(
    matches: ClassMatches, counts: np.ndarray, threshold: float, weights: Sequence[float]
) -> dict[str, np.ndarray]:
    objects, drawn = np.maximum(counts @ matches.objects, 1), counts[:, matches.image]
    is_shown = (matches.score >= threshold) & ~matches.is_ignored[0]
    hits = drawn @ (is_shown & matches.is_hit[0])
    precision, recall = hits / np.maximum(drawn @ is_shown, 1), hits / objects
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    capped = uncapped = _average_precisions(matches, drawn, objects)
    if not matches.is_within_cap.all():
        capped = _average_precisions(matches, drawn * matches.is_within_cap, objects)
    parts = [precision, recall, uncapped[0], uncapped.mean(0), f1]
    scores = {"fitness": np.average(parts, 0, weights), "mAP50": capped[0], "mAP": capped.mean(0)}
    return scores | {"precision": precision, "recall": recall, "F1": f1}


def _average_precisions(
    matches: ClassMatches, drawn: np.ndarray, objects: np.ndarray
) -> np.ndarray:
    """Return COCO's 101-point AP for each IoU threshold and draw, from R×D detection counts."""
    seen_by_all, results = drawn.cumsum(1), []
    for is_hit, is_ignored in zip(matches.is_hit, matches.is_ignored, strict=True):
        seen = (drawn * ~is_ignored).cumsum(1) if is_ignored.any() else seen_by_all
        hits = drawn[:, is_hit].cumsum(1)  # Recall changes only at a hit, so only those count.
        precision = hits / np.maximum(seen[:, is_hit], 1)
        # The best precision at this recall or any higher one.
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        # Each hit gives its precision to the recall levels that it is the first to reach.
        levels = np.searchsorted(_RECALL_LEVELS, hits / objects[:, None], side="right")
        results.append((envelope * np.diff(levels, prepend=0)).sum(1) / len(_RECALL_LEVELS))
    return np.array(results)
