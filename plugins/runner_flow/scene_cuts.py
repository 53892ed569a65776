"""Scene cut detection."""

import numpy as np
import torch
import torch.nn.functional as F

#: The thumbnails are so coarse that motion within a scene hardly changes them.
_THUMBNAIL_SIZE = (12, 12)
_CUT_MIN_CHANGE, _CUT_MAX_SIMILARITY = 12, 0.5


def is_scene_cut(first: np.ndarray, second: np.ndarray) -> bool:
    """Detect a scene cut: whether two 3×H×W frames differ strongly in both colour and layout."""
    one, other = _thumbnail(first), _thumbnail(second)
    if (one - other).abs().mean() < _CUT_MIN_CHANGE:
        return False
    layouts = [(each - each.mean((1, 2), keepdim=True)).flatten() for each in (one, other)]
    return bool(F.cosine_similarity(layouts[0], layouts[1], dim=0) < _CUT_MAX_SIMILARITY)


def _thumbnail(frame: np.ndarray) -> torch.Tensor:
    step = max(min(frame.shape[1:]) // 100, 1)
    subsampled = torch.from_numpy(frame[:, ::step, ::step].astype(np.float32))
    return F.adaptive_avg_pool2d(subsampled, _THUMBNAIL_SIZE)
