import torch
import torch.nn.functional as F
from torch import Tensor


def warp(image: Tensor, flow: Tensor) -> Tensor:
    """`image` at (x + u, y + v), sampled bilinearly, with coordinates clamped to its border."""
    height, width = image.shape[-2:]
    # In half precision 1025.3 is 1025, so coordinates are fp32 at least.
    exact = torch.promote_types(image.dtype, torch.float32)
    x = torch.arange(width, device=flow.device, dtype=exact) + flow[:, 0]
    y = torch.arange(height, device=flow.device, dtype=exact)[:, None] + flow[:, 1]
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], dim=-1)
    # grid_sample's backward pass on a CPU writes out of bounds at a NaN coordinate.
    grid = grid.nan_to_num(0, 1, -1)
    warped = F.grid_sample(image.to(exact), grid, padding_mode="border", align_corners=False)
    return warped.to(image.dtype)


def length(vectors: Tensor) -> Tensor:
    """The Euclidean norm over channels, B×1×H×W. Its gradient at zero is zero, not NaN."""
    exact = torch.promote_types(vectors.dtype, torch.float32)
    squared = vectors.to(exact).square().sum(1, keepdim=True)
    is_zero = squared == 0
    return squared.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0).to(vectors.dtype)
