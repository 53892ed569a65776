"""Carry flow from the positions where it is sure to those where it is not.

Flow is B×2×h×w, and `weights` is B×1×h×w, from 0 for a guess to 1 for a sure value.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_flow.ops.attention import attention, to_maps, to_tokens

_NUM_HYPOTHESES = 61
#: The fit is repeated with these multiples of the tolerance, so that it can grow from one region.
_TOLERANCE_FACTORS = (4, 2, 1)
#: A slope needs inliers that are spread out. This is a variance, with the longer side as the unit.
_SLOPE_DAMPING = 1e-4


def dominant_motion(flow: Tensor, weights: Tensor, tolerance: float, step: int = 1) -> Tensor:
    """Return the affine flow that most of the weight agrees with, which is usually the camera's.

    It starts from the most common vector, and is fitted by iteratively reweighted least squares.

    Args:
        flow: The flow to fit.
        weights: How sure each vector is.
        tolerance: Vectors farther than this from the fit count as outliers.
        step: Only one of this many rows and columns is used.
    """
    height, width = flow.shape[-2:]
    grid = _positions(flow) / max(height, width)
    positions, vectors, weights = (
        each[..., ::step, ::step].flatten(2) for each in (grid, flow, weights)
    )
    weights = weights + 1e-6

    hypotheses = vectors[..., :: vectors.shape[-1] // _NUM_HYPOTHESES | 1, None]
    votes = agreement(vectors[:, :, None] - hypotheses, 2 * tolerance)[:, 0]
    best = (votes @ weights.mT).argmax(1, keepdim=True)
    fitted = hypotheses[..., 0].gather(2, best.expand(-1, 2, -1))
    for factor in _TOLERANCE_FACTORS:
        shares = weights * agreement(vectors - fitted, factor * tolerance)
        shares = shares / shares.sum(2, keepdim=True).clamp_min(1e-30)
        centre, mean = positions @ shares.mT, vectors @ shares.mT
        offsets = positions - centre
        weighted = (offsets * shares).mT
        slopes = (vectors - mean) @ weighted @ _damped_inverse(offsets @ weighted)
        fitted = mean + slopes @ offsets
    return (mean + slopes @ (grid.flatten(2) - centre)).unflatten(2, (height, width))


def borrow_flow(flow: Tensor, weights: Tensor, appearance: Tensor, reach: Tensor) -> Tensor:
    """Return, at each position, a mean of the sure vectors that are near and look alike.

    Args:
        flow: The flow to borrow from.
        weights: How sure each vector is.
        appearance: B×C×h×w features. Positions look alike if these are within about 1.
        reach: The distance at which positions count as near.
    """
    positions = (_positions(flow) / reach).expand_as(flow)
    points = torch.cat([appearance, positions], 1)
    # Attention by -|query - key|² / 2 + log(weight). The query's own length cancels in the softmax.
    bias = (weights + 1e-12).log() - points.square().sum(1, keepdim=True) / 2
    queries = F.pad(points, (0, 0, 0, 0, 0, 1), value=1.0)
    keys = torch.cat([points, bias], 1)[..., ::2, ::2]
    # Padding the values to the keys' width lets attention skip storing the all-pairs matrix.
    values = F.pad(flow[..., ::2, ::2], (0, 0, 0, 0, 0, keys.shape[1] - 2))
    means = attention(to_tokens(queries), to_tokens(keys), to_tokens(values), scale=1.0)
    return to_maps(means[..., :2], like=flow)


def _positions(like: Tensor) -> Tensor:
    """Return each position's (x, y) from the centre, as 1×2×h×w."""
    rows, columns = (
        torch.arange(side, device=like.device, dtype=like.dtype) - (side - 1) / 2
        for side in like.shape[-2:]
    )
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"))[None]


def agreement(differences: Tensor, tolerance: float) -> Tensor:
    """Return Geman and McClure's weight of B×2×... residuals: 1 at zero, and 1/4 at `tolerance`."""
    return (1 + differences.square().sum(1, keepdim=True) / tolerance**2) ** -2


def _damped_inverse(covariance: Tensor) -> Tensor:
    """Invert B×2×2 symmetric matrices in closed form, since ONNX has no inverse."""
    xx, xy, _, yy = covariance.flatten(1).unbind(1)
    xx, yy = xx + _SLOPE_DAMPING, yy + _SLOPE_DAMPING
    return (torch.stack([yy, -xy, -xy, xx], 1) / (xx * yy - xy * xy)[:, None]).unflatten(1, (2, 2))
