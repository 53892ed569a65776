"""Which pixels of frame 1 are not seen in frame 2, as B×1×H×W masks."""

import torch
from torch import Tensor

from runner_flow.ops import lands_inside, splat, warp


def fails_round_trip(forward: Tensor, backward: Tensor) -> Tensor:
    """Those that leave the frame, or do not come back (Sundaram, Brox and Keutzer, ECCV 2010)."""
    back = warp(backward, forward)
    missed = (forward + back).square().sum(1, keepdim=True)
    allowed = 0.01 * (forward.square() + back.square()).sum(1, keepdim=True) + 0.5
    return ~(lands_inside(forward) & (missed <= allowed))


@torch.no_grad()
def loses_its_place(flow: Tensor, mismatch: Tensor) -> Tensor:
    """Those that leave the frame, or land where others do that match better there.

    It needs no backward flow, which would double the cost of training.
    """
    arrivals = splat(torch.cat([torch.ones_like(mismatch), mismatch], 1), flow)
    crowd, summed = warp(arrivals, flow).split(1, 1)
    return ~lands_inside(flow) | ((crowd > 1.5) & (mismatch * crowd > summed))
