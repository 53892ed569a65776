"""The initial flow for `--warm_start`."""

import numpy as np
import torch
import torch.nn.functional as F

from runner_flow.inference.resizing import resize_flow, scale_size
from runner_flow.ops import splat

_DOWNSCALE = 8


def forward_project(flow: np.ndarray) -> np.ndarray:
    """Predict the next pair's 2×H×W flow by moving each vector of `flow` to where it points."""
    size = flow.shape[1:]
    coarse = resize_flow(
        torch.from_numpy(flow).nan_to_num(0)[None], scale_size(size, 1 / _DOWNSCALE)
    )
    splatted = splat(torch.cat([coarse, torch.ones_like(coarse[:, :1])], 1), coarse)
    for _ in range(max(coarse.shape)):  # fill gaps from their neighbours
        is_gap = splatted[:, 2:] < 1e-3
        if not is_gap.any():
            break
        splatted = torch.where(is_gap, 9 * F.avg_pool2d(splatted, 3, 1, 1), splatted)
        splatted = splatted / splatted[:, 2:].clamp_min(1)
    return resize_flow(splatted[:, :2] / splatted[:, 2:].clamp_min(1e-3), size)[0].numpy()
