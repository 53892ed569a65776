"""Occlusion masks, B×1×H×W: true at the pixels of frame 1 that are not visible in frame 2."""

import torch
from torch import Tensor

from runner_flow.ops import lands_inside, splat, warp


def forward_backward_occlusion(forward: Tensor, backward: Tensor) -> Tensor:
    """Return a B×1×H×W occlusion mask, by the forward-backward consistency check of two flows.

    Pixels that leave the frame are occluded too. The thresholds are from Sundaram, Brox and
    Keutzer, ECCV 2010.
    """
    back = warp(backward, forward)
    error = (forward + back).square().sum(1, keepdim=True)
    threshold = 0.01 * (forward.square() + back.square()).sum(1, keepdim=True) + 0.5
    return ~(lands_inside(forward) & (error <= threshold))


@torch.no_grad()
def collision_occlusion(flow: Tensor, mismatch: Tensor) -> Tensor:
    """Estimate a B×1×H×W occlusion mask from the forward flow alone.

    A pixel is occluded if it leaves the frame, or lands on the same spot as pixels with a lower
    `mismatch` (photometric error). A backward flow would double the cost of training.
    """
    arrivals = splat(torch.cat([torch.ones_like(mismatch), mismatch], 1), flow)
    count, summed = warp(arrivals, flow).split(1, 1)
    return ~lands_inside(flow) | ((count > 1.5) & (mismatch * count > summed))
