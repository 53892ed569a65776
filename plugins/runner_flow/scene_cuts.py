"""Scene cut detection."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

#: The thumbnails are so coarse that motion within a scene hardly changes them.
_THUMBNAIL_SIZE = (12, 12)
#: At a cut, the thumbnails change by this part of their brightness, or by this many grey levels.
_MIN_RELATIVE_CHANGE, _SUFFICIENT_CHANGE = 0.15, 12
#: A smaller change, in grey levels, may be noise.
_MIN_CHANGE = 1.5
_MAX_SIMILARITY = 0.5
#: The pixels of a bar stay within this many grey levels of each other, despite compression.
_BAR_TOLERANCE = 3


def is_scene_cut(first: np.ndarray, second: np.ndarray) -> bool:
    """Detect a scene cut: whether two 3×H×W frames differ strongly in both colour and layout."""
    step = max(min(first.shape[1:]) // 100, 1)
    frames = np.stack([first[:, ::step, ::step], second[:, ::step, ::step]]).astype(np.float32)
    thumbnails = F.adaptive_avg_pool2d(_without_bars(torch.from_numpy(frames)), _THUMBNAIL_SIZE)
    threshold = (_MIN_RELATIVE_CHANGE * thumbnails.mean()).clamp(_MIN_CHANGE, _SUFFICIENT_CHANGE)
    if (thumbnails[0] - thumbnails[1]).abs().mean() < threshold:
        return False
    layouts = (thumbnails - thumbnails.mean((2, 3), keepdim=True)).flatten(1)
    return bool(F.cosine_similarity(layouts[0], layouts[1], dim=0) < _MAX_SIMILARITY)


def _without_bars(frames: Tensor) -> Tensor:
    """Crop plain bars off two opposite sides of 2×3×H×W frames. They make any two look alike.

    The same is cropped off both sides. Wider margins than a portrait video has on a wide screen
    are left, since they are more likely the plain ground around a moving object.
    """
    for side in (2, 3):
        lines = frames.mean(1, keepdim=True).movedim(side, 0).flatten(1)
        is_plain = lines.amax(1) - lines.amin(1) <= _BAR_TOLERANCE
        width = int((is_plain & is_plain.flip(0)).cumprod(0).sum())
        if width <= len(lines) / 2.8:
            frames = frames.narrow(side, width, len(lines) - 2 * width)
    return frames
