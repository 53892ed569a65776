"""Resize frames and flow."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def scale_size(size: Sequence[int], factor: float) -> tuple[int, int]:
    """Multiply a height and width by `factor`, rounding to at least one pixel."""
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def resize_frames(frames: Tensor, size: Sequence[int], antialias: bool = True) -> Tensor:
    """Resize B×3×T×H×W frames bilinearly to `size`, a height and a width."""
    resized = _resize(frames.flatten(1, 2), size, antialias)
    return resized.unflatten(1, frames.shape[1:3]).to(frames.dtype)


def resize_flow(flow: Tensor, size: Sequence[int], antialias: bool = True) -> Tensor:
    """Resize B×2×H×W flow, and rescale its vectors to pixels of the new size."""
    u, v = _resize(flow, size, antialias).unbind(1)
    return torch.stack([u * (size[1] / flow.shape[3]), v * (size[0] / flow.shape[2])], 1)


def _resize(channels: Tensor, size: Sequence[int], antialias: bool) -> Tensor:
    shrinks = size[0] < channels.shape[2] or size[1] < channels.shape[3]
    return F.interpolate(
        channels.float(), tuple(size), mode="bilinear", antialias=antialias and shrinks
    )
