from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def scaled(size: Sequence[int], factor: float) -> tuple[int, int]:
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def resized_frames(frames: Tensor, size: Sequence[int]) -> Tensor:
    """B×3×2×H×W."""
    return _resized(frames.flatten(1, 2), size).unflatten(1, (3, 2)).to(frames.dtype)


def resized_flow(flow: Tensor, size: Sequence[int]) -> Tensor:
    """B×2×H×W, with its vectors in the pixels of the new size."""
    u, v = _resized(flow, size).unbind(1)
    return torch.stack([u * (size[1] / flow.shape[3]), v * (size[0] / flow.shape[2])], 1)


def _resized(channels: Tensor, size: Sequence[int]) -> Tensor:
    shrinks = size[0] < channels.shape[2] or size[1] < channels.shape[3]
    return F.interpolate(channels.float(), tuple(size), mode="bilinear", antialias=shrinks)
