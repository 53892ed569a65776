"""FlowNetC's correlation layer, a local cost volume, computed with matrix products."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_flow.ops.cpu_fastpath import is_cpu_inference

#: The number of columns in one matrix product. Its memory grows with their square.
_STRIP_WIDTH = 128
#: The height and width of the blocks of cells that share one matrix product in CPU inference.
_BLOCK = (8, 16)
#: With fewer multiplications per cell than this, one call per block costs more than it saves.
_MIN_PRODUCTS_FOR_BLOCKS = 20_000


def correlate(first: Tensor, second: Tensor, radius: int, stride: int = 1) -> Tensor:
    """Compute a local cost volume: the channel mean of first(y, x) · second(y + dy, x + dx).

    Args:
        first: B×C×H×W features.
        second: Features of the same shape. They count as zero outside the image.
        radius: dy and dx each take 2·radius + 1 values, centred on 0.
        stride: The distance between neighbouring values of dy and of dx.

    Returns:
        B×(2·radius + 1)²×H×W, with dy as the slower index.
    """
    products_per_cell = first.shape[1] * (2 * radius + 1) ** 2
    if is_cpu_inference(first) and products_per_cell >= _MIN_PRODUCTS_FOR_BLOCKS:
        return _correlate_by_blocks(first, second.float(), radius, stride)
    return _correlate_by_rows(first, second, radius, stride)


def _correlate_by_rows(first: Tensor, second: Tensor, radius: int, stride: int) -> Tensor:
    """Compute `correlate`'s cost volume by matrix products of image rows. Supports autograd."""
    batch, channels, height, width = first.shape
    window = 2 * radius + 1
    rows = _split_columns_by_phase(first.float() / channels, stride)
    padded = F.pad(
        _split_columns_by_phase(second.float(), stride),
        (0, 0, radius, radius, 0, 0, 0, 0, radius * stride, radius * stride),
    )
    shifted = [padded[top : top + height] for top in range(0, window * stride, stride)]
    stacked = torch.stack([_banded_products(rows, other_rows, window) for other_rows in shifted])
    # The dimensions of `stacked` are dy, y, batch, phase, column and dx.
    volume = stacked.permute(2, 0, 5, 1, 4, 3).reshape(batch, window**2, height, -1)
    return volume[..., :width].to(first.dtype)


def _banded_products(rows: Tensor, other_rows: Tensor, window: int) -> Tensor:
    """Return the dot products of column x of `rows` with `window` columns of `other_rows`.

    Those columns are x to x + window - 1. Inputs are ...×columns×C, and the result is
    ...×columns×window.
    """
    strips = []
    for left in range(0, rows.shape[-2], _STRIP_WIDTH):
        # Multiplying all pairs of columns computes far more products than are needed. But one
        # matrix product is still much faster than an elementwise product for each shift.
        others = other_rows[..., left : left + _STRIP_WIDTH + window - 1, :]
        products = rows[..., left : left + _STRIP_WIDTH, :] @ others.transpose(-1, -2)
        band = products.flatten(-2).unfold(-1, window, products.shape[-1] + 1)
        strips.append(band.contiguous())  # the copy lets the other products be freed
    return torch.cat(strips, -2) if len(strips) > 1 else strips[0]


def _split_columns_by_phase(features: Tensor, stride: int) -> Tensor:
    """Rearrange B×C×H×W to H×B×stride×(W/stride)×C, grouping the columns by x % stride.

    A strided correlation only compares columns of the same group.
    """
    features = F.pad(features, (0, -features.shape[-1] % stride))
    return features.unflatten(-1, (-1, stride)).permute(2, 0, 4, 3, 1).contiguous()


def _correlate_by_blocks(first: Tensor, second: Tensor, radius: int, stride: int) -> Tensor:
    """Compute `correlate`'s cost volume with one matrix product per block, without autograd.

    Each block of `first` is multiplied only with its search region in `second`. That takes a third
    of the multiplications of `_correlate_by_rows`.
    """
    batch, channels, height, width = first.shape
    window = 2 * radius + 1
    first, second = _split_into_subgrids(first, stride), _split_into_subgrids(second, stride)
    rows, columns = first.shape[3:5]
    volume = first.new_empty(batch, window, window, rows, stride, columns, stride)
    volume_by_subgrid = volume.permute(0, 4, 6, 3, 5, 1, 2)
    for x, search_x, padding_x in _block_spans(columns, _BLOCK[1], radius):
        strip, search_strip = first[..., x, :].contiguous(), second[..., search_x, :].contiguous()
        for y, search_y, padding_y in _block_spans(rows, _BLOCK[0], radius):
            block, region = strip[:, :, :, y], search_strip[:, :, :, search_y]
            products = block.flatten(3, 4) @ region.flatten(3, 4).mT
            products = products.view(*block.shape[:5], *region.shape[3:5])
            products = F.pad(products, (*padding_x, *padding_y))
            # A step to the next cell also moves its window one step in the search region.
            *outer, block_y, block_x, region_y, region_x = products.stride()
            strides = (*outer, block_y + region_y, block_x + region_x, region_y, region_x)
            windows = products.as_strided((*block.shape[:5], window, window), strides)
            torch.div(windows, channels, out=volume_by_subgrid[:, :, :, y, x])
    return volume.view(batch, window**2, rows * stride, -1)[..., :height, :width]


def _split_into_subgrids(features: Tensor, stride: int) -> Tensor:
    """Rearrange B×C×H×W to B×stride×stride×rows×columns×C, by (y % stride, x % stride).

    A strided correlation only compares positions of the same subgrid.
    """
    features = features.contiguous(memory_format=torch.channels_last)
    padding = (0, -features.shape[3] % stride, 0, -features.shape[2] % stride)
    if any(padding):
        features = F.pad(features, padding)
    return features.unflatten(3, (-1, stride)).unflatten(2, (-1, stride)).permute(0, 3, 5, 2, 4, 1)


def _block_spans(
    size: int, block_size: int, radius: int
) -> Iterator[tuple[slice, slice, tuple[int, int]]]:
    """Split an axis into blocks, and yield (block slice, search slice, padding) for each.

    The search slice reaches `radius` past the block. The padding is its overhang at either end.
    """
    for start in range(0, size, block_size):
        end = min(start + block_size, size)
        padding = max(radius - start, 0), max(end + radius - size, 0)
        yield slice(start, end), slice(max(start - radius, 0), end + radius), padding
