"""Scene cut detection, and the initial flow for `--warm_start`."""

import numpy as np
import torch
import torch.nn.functional as F

from runner_flow.inference.resizing import resize_flow, scale_size
from runner_flow.ops import splat

#: The thumbnails are so coarse that motion within a scene hardly changes them.
_THUMBNAIL_SIZE = (12, 12)
_CUT_MIN_CHANGE, _CUT_MAX_SIMILARITY = 12, 0.5
_DOWNSCALE = 8


def is_scene_cut(first: np.ndarray, second: np.ndarray) -> bool:
    """Detect a scene cut: whether two 3×H×W frames differ strongly in both colour and layout."""
    one, other = _thumbnail(first), _thumbnail(second)
    if (one - other).abs().mean() < _CUT_MIN_CHANGE:
        return False
    layouts = [(each - each.mean((1, 2), keepdim=True)).flatten() for each in (one, other)]
    return bool(F.cosine_similarity(layouts[0], layouts[1], dim=0) < _CUT_MAX_SIMILARITY)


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


def _thumbnail(frame: np.ndarray) -> torch.Tensor:
    step = max(min(frame.shape[1:]) // 100, 1)
    subsampled = torch.from_numpy(frame[:, ::step, ::step].astype(np.float32))
    return F.adaptive_avg_pool2d(subsampled, _THUMBNAIL_SIZE)
