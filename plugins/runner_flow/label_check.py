"""The label check of `runner check`: detect common mistakes in a dataset's flow, by warping.

The ground truth is suspect if a correction, such as negating it, clearly lowers the warping error.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runner import Sample, Task, UserError, pluralize
from runner_flow.augmentation import Augmented
from runner_flow.datasets.pairs import PairFiles
from runner_flow.ops import lands_inside, warp

_PAIRS_CHECKED = 16
_MAX_PIXELS = 120_000
#: A correction counts if its error is under this fraction of both the labels' and zero flow's.
_CLEARLY_BETTER = 0.8
#: If the frames differ by fewer grey levels than this, they are too alike or too plain to judge.
_MIN_DIFFERENCE = 0.3
#: The key of the uncorrected labels' error, beside those of the corrections.
_UNCHANGED = ""
_WRONG_SCALE = "their scale is wrong, and must be the frames' pixels"
_NOT_PIXELS = "their scale must be pixels"


def _multiply(u: float, v: float) -> Callable[[Tensor], Tensor]:
    return lambda flow: flow * flow.new_tensor([u, v]).view(2, 1, 1)


def _multiply_by_size(fraction: float) -> Callable[[Tensor], Tensor]:
    return lambda flow: _multiply(fraction * flow.shape[3], fraction * flow.shape[2])(flow)


#: The correction for each mistake, keyed by its description. The most common come first, and win a
#: tie.
_CORRECTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "negated: they point from frame 2 to frame 1, or the frames are swapped": _multiply(-1, -1),
    "with u and v swapped: the first component must be the horizontal one": lambda f: f.flip(1),
    "turned upside down: their rows run from the bottom up, as in a PFM file": lambda f: f.flip(2),
    "with v negated: v must be positive downwards": _multiply(1, -1),
    "with u negated: u must be positive to the right": _multiply(-1, 1),
    "turned upside down, with v negated": lambda flow: _multiply(1, -1)(flow.flip(2)),
    "negated, with u and v swapped": lambda flow: -flow.flip(1),
    **{
        f"{verb} by {factor}: {_WRONG_SCALE}": _multiply(by, by)
        for factor in (1.5, 2, 3, 4, 8, 20, 64)
        for verb, by in (("multiplied", factor), ("divided", 1 / factor))
    },
    f"multiplied by the frame's width and height: {_NOT_PIXELS}": _multiply_by_size(1),
    f"multiplied by half the frame's width and height: {_NOT_PIXELS}": _multiply_by_size(0.5),
}


def check_labels(dataset: Any, task: Task) -> str | None:
    """Check a dataset's ground-truth flow by warping a few pairs, and return a one-line summary.

    Raises UserError if the flow looks wrong. Returns None if no pair can be judged.
    """
    if isinstance(dataset, Augmented):  # a crop or a flip would disguise the mistake
        dataset = copy.copy(dataset)
        dataset.slot = "validation_dataset"
    distinct = len(dataset.pairs if isinstance(dataset, PairFiles) else dataset)
    errors_by_pair: dict[int, dict[str, float]] = {}
    indices = np.linspace(0, distinct - 1, _PAIRS_CHECKED).round().astype(int).tolist()
    for index in dict.fromkeys(indices):
        sample = task.prepare(dataset[index], "validation")
        if sample.target is not None and (errors := _warping_errors(sample)):
            errors_by_pair[index] = errors
    if not errors_by_pair:
        return None
    tried = pluralize(len(errors_by_pair), "pair")
    suspects = {
        index: best
        for index, errors in errors_by_pair.items()
        if (best := _best_correction(errors))
    }
    if suspects:
        correction, count = Counter(suspects.values()).most_common(1)[0]
        index = next(index for index in suspects if suspects[index] == correction)
        others = len(suspects) - count
        errors = errors_by_pair[index]
        message = (
            f"in {count} of {tried} tried, the labels fit better {correction}. In sample "
            f"{task.describe_sample(dataset, index)}, the corrected flow leaves "
            f"{errors[correction]:.0%} of the frames' difference, and the labels leave "
            f"{errors[_UNCHANGED]:.0%}"
        )
        if others:
            message += f". Other mistakes fit better in {others} more"
        raise UserError(message)
    median_error = float(np.median([errors[_UNCHANGED] for errors in errors_by_pair.values()]))
    summary = f"warping by them leaves {median_error:.0%} of the frames' difference, in {tried}"
    if median_error >= 1:
        raise UserError(f"{summary}, so they explain nothing; do they belong to these frames?")
    return summary


def _best_correction(errors: dict[str, float]) -> str | None:
    """Return the name of the correction that clearly lowers the warping error, or None."""
    best = min(_CORRECTIONS, key=errors.__getitem__)
    return best if errors[best] < _CLEARLY_BETTER * min(errors[_UNCHANGED], 1) else None


def _warping_errors(sample: Sample) -> dict[str, float] | None:
    """Return the warping errors of a sample's ground truth and of each correction, by name.

    Errors are divided by that of zero flow. Returns None if the sample cannot be judged.
    """
    flow = sample.target.masked_fill(~sample.extras["valid"], math.nan)[None]
    step = math.ceil(math.sqrt(flow[0, 0].numel() / _MAX_PIXELS))
    grey = sample.inputs.mean(0)[-2:, None]
    # A band-pass filter: it removes noise and aliasing, and also changes in lighting.
    detail = (_box_blur(grey, step // 2 + 1) - _box_blur(grey, 8 * step))[..., ::step, ::step]
    first, second = detail.split(1)
    zero_flow_error = (first - second).abs()

    def relative_error(candidate: Tensor) -> float:
        subsampled = candidate[..., ::step, ::step] / step
        known = subsampled[:, :1].isfinite()
        warped_error = (first - warp(second, subsampled)).abs()
        error = torch.where(lands_inside(subsampled), warped_error, zero_flow_error)
        return float(error[known].sum() / zero_flow_error[known].sum())

    known = flow[:, :1, ::step, ::step].isfinite()
    if known.sum() < 100 or not zero_flow_error[known].mean() > _MIN_DIFFERENCE:
        return None
    corrected = {
        name: relative_error(correction(flow)) for name, correction in _CORRECTIONS.items()
    }
    finite = {name: error if math.isfinite(error) else 1 for name, error in corrected.items()}
    return {_UNCHANGED: relative_error(flow)} | finite


def _box_blur(images: Tensor, radius: int) -> Tensor:
    padded = F.pad(images, [radius] * 4, mode="replicate")
    side = 2 * radius + 1
    return F.avg_pool2d(F.avg_pool2d(padded, (side, 1), 1), (1, side), 1)
