"""Whether a dataset's flow fits its frames, or would fit better if a usual mistake were undone."""

import copy
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runner import Sample, Task, UserError
from runner_flow.augmentation import Augmented
from runner_flow.datasets.pairs import PairFiles
from runner_flow.ops import lands_inside, warp
from runner_flow.progress import how_many

_PAIRS = 16
_MOST_PIXELS = 120_000
#: A mistake must leave at most this share of the labels' mismatch, and of no motion's.
_CLEARLY_BETTER = 0.8
#: Under this mismatch, in grey levels, the frames are too alike or too plain to tell anything.
_LEAST_MISMATCH = 0.3


def _times(u: float, v: float) -> Callable[[Tensor], Tensor]:
    return lambda flow: flow * flow.new_tensor([u, v]).view(2, 1, 1)


def _by_size(share: float) -> Callable[[Tensor], Tensor]:
    return lambda flow: _times(share * flow.shape[3], share * flow.shape[2])(flow)


#: What undoes each mistake, by the words that say so. The commonest come first, and win a tie.
_REMEDIES: dict[str, Callable[[Tensor], Tensor]] = {
    "negated: they point from frame 2 to frame 1, or the frames are swapped": _times(-1, -1),
    "with u and v swapped: the first component is to be the horizontal one": lambda f: f.flip(1),
    "turned upside down: their rows run from the bottom up, as in a PFM file": lambda f: f.flip(2),
    "with v negated: it is to be positive downwards": _times(1, -1),
    "with u negated: it is to be positive to the right": _times(-1, 1),
    "turned upside down, with v negated": lambda flow: _times(1, -1)(flow.flip(2)),
    "negated, with u and v swapped": lambda flow: -flow.flip(1),
    **{
        f"{verb} by {factor}: their scale is wrong, and is to be the frames' pixels": _times(by, by)
        for factor in (1.5, 2, 3, 4, 8, 20, 64)
        for verb, by in (("multiplied", factor), ("divided", 1 / factor))
    },
    "multiplied by the frame's width and height: their scale is to be pixels": _by_size(1),
    "multiplied by half the frame's width and height: their scale is to be pixels": _by_size(0.5),
}


def judge_labels(dataset: Any, task: Task) -> str | None:
    if isinstance(dataset, Augmented):  # a crop or a flip would disguise the mistake
        dataset = copy.copy(dataset)
        dataset.slot = "validation_dataset"
    distinct = len(dataset.pairs if isinstance(dataset, PairFiles) else dataset)
    fits: dict[int, dict[str, float]] = {}
    for index in dict.fromkeys(np.linspace(0, distinct - 1, _PAIRS).round().astype(int).tolist()):
        sample = task.prepare(dataset[index], "validation")
        if sample.target is not None and (fit := _fits(sample)):
            fits[index] = fit
    if not fits:
        return None
    tried = how_many(len(fits), "pair")
    suspects = {index: best for index, fit in fits.items() if (best := _better_than_labels(fit))}
    if suspects:
        remedy, count = Counter(suspects.values()).most_common(1)[0]
        index = next(index for index in suspects if suspects[index] == remedy)
        others = len(suspects) - count
        raise UserError(
            f"in {count} of {tried} tried they fit better {remedy}. In sample "
            f"{task.describe_sample(dataset, index)}, warping by that leaves "
            f"{fits[index][remedy]:.0%} of the frames' difference, and by the labels "
            f"{fits[index]['']:.0%}"
            + f". Other mistakes fit better in {others} more"
            * bool(others)
        )
    left = float(np.median([fit[""] for fit in fits.values()]))
    said = f"warping by them leaves {left:.0%} of the frames' difference, in {tried}"
    if left >= 1:
        raise UserError(f"{said}, so they explain nothing; are they those of these frames?")
    return said


def _better_than_labels(fit: dict[str, float]) -> str | None:
    best = min(_REMEDIES, key=fit.__getitem__)
    return best if fit[best] < _CLEARLY_BETTER * min(fit[""], 1) else None


def _fits(sample: Sample) -> dict[str, float] | None:
    """The mismatch under the labels ("") and each remedy, as a share of that under no motion."""
    flow = sample.target.masked_fill(~sample.extras["valid"], math.nan)[None]
    step = math.ceil(math.sqrt(flow[0, 0].numel() / _MOST_PIXELS))
    grey = sample.inputs.mean(0)[:, None]
    # Blurred a little against noise and aliasing, and less its surroundings against lighting.
    detail = (_blurred(grey, step // 2 + 1) - _blurred(grey, 8 * step))[..., ::step, ::step]
    first, second = detail.split(1)
    still = (first - second).abs()

    def share_left(candidate: Tensor) -> float:
        thinned = candidate[..., ::step, ::step] / step
        known = thinned[:, :1].isfinite()
        moved = (first - warp(second, thinned)).abs()
        return float(
            torch.where(lands_inside(thinned), moved, still)[known].sum() / still[known].sum()
        )

    known = flow[:, :1, ::step, ::step].isfinite()
    if known.sum() < 100 or not still[known].mean() > _LEAST_MISMATCH:
        return None
    shares = {name: share_left(remedy(flow)) for name, remedy in _REMEDIES.items()}
    return {"": share_left(flow)} | {n: s if math.isfinite(s) else 1 for n, s in shares.items()}


def _blurred(pictures: Tensor, radius: int) -> Tensor:
    padded = F.pad(pictures, [radius] * 4, mode="replicate")
    side = 2 * radius + 1
    return F.avg_pool2d(F.avg_pool2d(padded, (side, 1), 1), (1, side), 1)
