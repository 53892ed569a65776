"""RAFT's convex upsampling."""

import torch.nn.functional as F
from torch import Tensor


def convex_upsample(values: Tensor, mask: Tensor, factor: int) -> Tensor:
    """Enlarge B×C×h×w values: each pixel is a convex combination of its 3×3 coarse neighbours.

    `mask` holds the logits of the weights, B×(9·factor²)×h×w. Neighbours outside the map are zero.
    """
    batch, channels, height, width = values.shape
    weights = mask.to(values.dtype).reshape(batch, 1, 9, -1, height, width).softmax(2)
    neighbours = F.unfold(values, 3, padding=1).view(batch, channels, 9, 1, height, width)
    return F.pixel_shuffle((weights * neighbours).sum(2).flatten(1, 2), factor)
