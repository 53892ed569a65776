from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor


def warp(image: Tensor, flow: Tensor) -> Tensor:
    """`image` at (x + u, y + v), sampled bilinearly, with coordinates clamped to its border."""
    height, width = image.shape[-2:]
    # In half precision 1025.3 is 1025, so coordinates are fp32 at least.
    exact = torch.promote_types(image.dtype, torch.float32)
    x, y = _ends(flow, (height, width), exact)
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], dim=-1)
    # grid_sample's backward pass on a CPU writes out of bounds at a NaN coordinate.
    grid = grid.nan_to_num(0, 1, -1)
    warped = F.grid_sample(image.to(exact), grid, padding_mode="border", align_corners=False)
    return warped.to(image.dtype)


def splat(values: Tensor, flow: Tensor) -> Tensor:
    """The sums of `values` carried to (x + u, y + v), each shared among its four nearest pixels."""
    height, width = flow.shape[-2:]
    x, y = (end.nan_to_num(-2, -2, -2) for end in _ends(flow, (height, width), values.dtype))
    sums = values.new_zeros(*values.shape[:2], height * width)
    for column, row in product((x.floor(), x.floor() + 1), (y.floor(), y.floor() + 1)):
        inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        share = (1 - (x - column).abs()) * (1 - (y - row).abs()) * inside
        places = (row.long() * width + column.long()) * inside
        shared = (values * share[:, None]).flatten(2)
        sums.scatter_add_(2, places.flatten(1)[:, None].expand_as(sums), shared)
    return sums.view(values.shape)


def lands_inside(flow: Tensor) -> Tensor:
    """B×1×H×W: whether (x + u, y + v) is on a pixel of the frame."""
    height, width = flow.shape[-2:]
    x, y = _ends(flow, (height, width), torch.float32)
    return ((x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5))[:, None]


def length(vectors: Tensor) -> Tensor:
    """The Euclidean norm over channels, B×1×H×W. Its gradient at zero is zero, not NaN."""
    exact = torch.promote_types(vectors.dtype, torch.float32)
    squared = vectors.to(exact).square().sum(1, keepdim=True)
    is_zero = squared == 0
    return squared.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0).to(vectors.dtype)


def _ends(flow: Tensor, size: tuple[int, int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows, columns = (torch.arange(side, device=flow.device, dtype=dtype) for side in size)
    return columns + flow[:, 0], rows[:, None] + flow[:, 1]
