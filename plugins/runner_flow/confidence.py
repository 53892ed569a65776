"""Confidence, which for every model is the expected error of its flow in pixels."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runner import UserError
from runner_flow.ops import length, warp

#: The name of the model's output, which is B×1×H×W.
EXPECTED_ERROR = "expected_error"
#: The fractions of the pixels that a sparsification curve removes.
REMOVED_FRACTIONS = torch.arange(100, dtype=torch.float64) / 100
#: A round trip can come home by chance, so its miss is averaged over a window. And a model's errors
#: in the two directions partly cancel. Both numbers were chosen on generated scenes, with TinyFlow
#: and RAFTSmall.
_WINDOW, _ERROR_PER_MISS = 11, 1.7


def expected_error_in(
    outputs: Mapping[str, Any], flow: Tensor, strict: bool = True
) -> Tensor | None:
    """Return the B×1×H×W expected error among a model's other outputs, or None.

    If `strict`, an output of that name with another shape raises UserError.
    """
    error = outputs.get(EXPECTED_ERROR)
    wanted = (flow.shape[0], 1, *flow.shape[2:])
    if torch.is_tensor(error) and error.shape in (wanted, (wanted[0], *wanted[2:])):
        return error.reshape(wanted)
    if error is None or not strict:
        return None
    found = tuple(error.shape) if torch.is_tensor(error) else f"a {type(error).__name__}"
    raise UserError(f"the model's {EXPECTED_ERROR} must be one map of {wanted}, not {found}")


def forward_backward_error(forward: Tensor, backward: Tensor) -> Tensor:
    """Estimate a flow's B×1×H×W error from the distance by which a round trip misses its start."""
    miss = length(forward + warp(backward, forward))
    for kernel in ((_WINDOW, 1), (1, _WINDOW)):
        padding = (kernel[0] // 2, kernel[1] // 2)
        miss = F.avg_pool2d(miss, kernel, 1, padding, count_include_pad=False)
    return _ERROR_PER_MISS * miss


def sparsification_curve(error: Tensor, ranking: Tensor) -> Tensor:
    """Return the mean of N errors as the pixels with the highest `ranking` are removed.

    There is one value for each of `REMOVED_FRACTIONS`, relative to the mean of all errors.
    """
    sums = error[ranking.argsort(stable=True)].cpu().double().cumsum(0)
    kept = len(error) - (len(error) * REMOVED_FRACTIONS).long()
    means = sums[kept - 1] / kept
    return means / means[0].clamp_min(1e-12)
