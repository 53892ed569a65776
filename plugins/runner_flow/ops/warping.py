"""Backward warping, forward splatting and other per-pixel operations on flow."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor


def warp(image: Tensor, flow: Tensor) -> Tensor:
    """Warp backward: sample `image` bilinearly at (x + u, y + v), clamped to its border."""
    height, width = image.shape[-2:]
    # Half precision rounds 1025.3 to 1025, so coordinates are at least fp32.
    dtype = torch.promote_types(image.dtype, torch.float32)
    x, y = _end_points(flow, (height, width), dtype)
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], dim=-1)
    # grid_sample's backward pass on a CPU writes out of bounds at a NaN coordinate.
    grid = grid.nan_to_num(0, 1, -1)
    warped = F.grid_sample(image.to(dtype), grid, padding_mode="border", align_corners=False)
    return warped.to(image.dtype)


def splat(values: Tensor, flow: Tensor) -> Tensor:
    """Warp forward: add each value to the four pixels around (x + u, y + v), bilinearly."""
    height, width = flow.shape[-2:]
    x, y = _end_points(flow, (height, width), values.dtype)
    x, y = x.nan_to_num(-2, -2, -2), y.nan_to_num(-2, -2, -2)  # outside, and so dropped
    sums = values.new_zeros(*values.shape[:2], height * width)
    for column, row in product((x.floor(), x.floor() + 1), (y.floor(), y.floor() + 1)):
        inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        weight = (1 - (x - column).abs()) * (1 - (y - row).abs()) * inside
        indices = (row.long() * width + column.long()) * inside
        weighted = (values * weight[:, None]).flatten(2)
        sums.scatter_add_(2, indices.flatten(1)[:, None].expand_as(sums), weighted)
    return sums.view(values.shape)


def lands_inside(flow: Tensor) -> Tensor:
    """Return a B×1×H×W mask of the pixels whose end point (x + u, y + v) is in the frame."""
    height, width = flow.shape[-2:]
    x, y = _end_points(flow, (height, width), torch.float32)
    return ((x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5))[:, None]


def length(vectors: Tensor) -> Tensor:
    """Return the B×1×H×W Euclidean norm over channels. Its gradient at zero is 0, not NaN."""
    dtype = torch.promote_types(vectors.dtype, torch.float32)
    squared = vectors.to(dtype).square().sum(1, keepdim=True)
    is_zero = squared == 0
    return squared.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0).to(vectors.dtype)


def _end_points(flow: Tensor, size: tuple[int, int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows, columns = (torch.arange(side, device=flow.device, dtype=dtype) for side in size)
    return columns + flow[:, 0], rows[:, None] + flow[:, 1]
