"""What one pair of a clip tells about the next."""

import numpy as np
import torch
import torch.nn.functional as F

from runner_flow.inference.resizing import resized_flow, scaled
from runner_flow.ops import splat

#: So coarse that motion within a scene hardly shows.
_THUMBNAIL = (12, 12)
_LEAST_CHANGE_AT_A_CUT, _MOST_LIKENESS_AT_A_CUT = 12, 0.5
_CELL = 8


def is_scene_cut(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two 3×H×W frames differ in their colours and in their layout too."""
    one, other = _thumbnail(first), _thumbnail(second)
    if (one - other).abs().mean() < _LEAST_CHANGE_AT_A_CUT:
        return False
    layouts = [(each - each.mean((1, 2), keepdim=True)).flatten() for each in (one, other)]
    return bool(F.cosine_similarity(layouts[0], layouts[1], dim=0) < _MOST_LIKENESS_AT_A_CUT)


def carried_forward(flow: np.ndarray) -> np.ndarray:
    """A guess at the next pair's flow: each vector, at the place that it points to."""
    size = flow.shape[1:]
    coarse = resized_flow(torch.from_numpy(flow).nan_to_num(0)[None], scaled(size, 1 / _CELL))
    landed = splat(torch.cat([coarse, torch.ones_like(coarse[:, :1])], 1), coarse)
    for _ in range(max(coarse.shape)):  # gaps take their neighbours' motion
        is_gap = landed[:, 2:] < 1e-3
        if not is_gap.any():
            break
        landed = torch.where(is_gap, 9 * F.avg_pool2d(landed, 3, 1, 1), landed)
        landed = landed / landed[:, 2:].clamp_min(1)
    return resized_flow(landed[:, :2] / landed[:, 2:].clamp_min(1e-3), size)[0].numpy()


def _thumbnail(frame: np.ndarray) -> torch.Tensor:
    step = max(min(frame.shape[1:]) // 100, 1)
    thinned = torch.from_numpy(frame[:, ::step, ::step].astype(np.float32))
    return F.adaptive_avg_pool2d(thinned, _THUMBNAIL)
