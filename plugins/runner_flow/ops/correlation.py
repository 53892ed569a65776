from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_flow.ops.cpu_fastpath import infers_on_a_cpu

#: Columns in one matrix product, whose memory grows with their square.
_STRIP = 128
#: The cells that are matched together with all that any of them reaches.
_BLOCK = (8, 16)
#: For less work a cell, a call for each block costs more than it saves.
_LEAST_PRODUCTS_IN_BLOCKS = 20_000


def correlate(first: Tensor, second: Tensor, radius: int, stride: int = 1) -> Tensor:
    """The mean over channels of first(y, x) · second(y + dy, x + dx), zero outside the image.

    Args:
        first: B×C×H×W features.
        second: Features of the same shape.
        radius: dy and dx each take 2·radius + 1 values, centred on 0.
        stride: The distance between neighbouring values.

    Returns:
        B×(2·radius + 1)²×H×W, with dy as the slower index.
    """
    batch, channels, height, width = first.shape
    window = 2 * radius + 1
    if infers_on_a_cpu(first) and channels * window**2 >= _LEAST_PRODUCTS_IN_BLOCKS:
        return _in_blocks(first, second.float(), radius, stride)
    rows = _rows_by_phase(first.float() / channels, stride)
    padded = F.pad(
        _rows_by_phase(second.float(), stride),
        (0, 0, radius, radius, 0, 0, 0, 0, radius * stride, radius * stride),
    )
    shifted = [padded[top : top + height] for top in range(0, window * stride, stride)]
    stacked = torch.stack([_band(rows, others, window) for others in shifted])
    # From dy, y, batch, phase, column, dx.
    volume = stacked.permute(2, 0, 5, 1, 4, 3).reshape(batch, window**2, height, -1)
    return volume[..., :width].to(first.dtype)


def _band(rows: Tensor, others: Tensor, window: int) -> Tensor:
    """The products of column x with the other row's columns x to x + window - 1."""
    strips = []
    for left in range(0, rows.shape[-2], _STRIP):
        # Every column against every column: far more products than are needed, yet as one
        # matrix product much faster than a multiplication for each shift.
        partners = others[..., left : left + _STRIP + window - 1, :]
        products = rows[..., left : left + _STRIP, :] @ partners.transpose(-1, -2)
        diagonal = products.flatten(-2).unfold(-1, window, products.shape[-1] + 1)
        strips.append(diagonal.contiguous())  # which frees the rest of the products
    return torch.cat(strips, -2) if len(strips) > 1 else strips[0]


def _rows_by_phase(features: Tensor, stride: int) -> Tensor:
    """H×B×stride×columns×C. Columns only ever meet those a multiple of `stride` away."""
    features = F.pad(features, (0, -features.shape[-1] % stride))
    return features.unflatten(-1, (-1, stride)).permute(2, 0, 4, 3, 1).contiguous()


def _in_blocks(first: Tensor, second: Tensor, radius: int, stride: int) -> Tensor:
    """With a third of the products that whole rows take, since few are of cells too far apart."""
    batch, channels, height, width = first.shape
    own, others, window = _grids(first, stride), _grids(second, stride), 2 * radius + 1
    rows, columns = own.shape[3:5]
    volume = first.new_empty(batch, window, window, rows, stride, columns, stride)
    by_grid = volume.permute(0, 4, 6, 3, 5, 1, 2)
    for x, near_x, margins_x in _spans(columns, _BLOCK[1], radius):
        strip, near_strip = own[..., x, :].contiguous(), others[..., near_x, :].contiguous()
        for y, near_y, margins_y in _spans(rows, _BLOCK[0], radius):
            cells, partners = strip[:, :, :, y], near_strip[:, :, :, near_y]
            products = cells.flatten(3, 4) @ partners.flatten(3, 4).mT
            products = products.view(*cells.shape[:5], *partners.shape[3:5])
            products = F.pad(products, (*margins_x, *margins_y))
            # Each cell's window lies one further on than its neighbour's.
            *grids, down, across, other_down, other_across = products.stride()
            steps = (*grids, down + other_down, across + other_across, other_down, other_across)
            windows = products.as_strided((*cells.shape[:5], window, window), steps)
            torch.div(windows, channels, out=by_grid[:, :, :, y, x])
    return volume.view(batch, window**2, rows * stride, -1)[..., :height, :width]


def _grids(features: Tensor, stride: int) -> Tensor:
    """B×stride×stride×rows×columns×C: the cells of a grid meet only each other."""
    features = features.contiguous(memory_format=torch.channels_last)
    if any(margins := (0, -features.shape[3] % stride, 0, -features.shape[2] % stride)):
        features = F.pad(features, margins)
    return features.unflatten(3, (-1, stride)).unflatten(2, (-1, stride)).permute(0, 3, 5, 2, 4, 1)


def _spans(side: int, length: int, radius: int) -> Iterator[tuple[slice, slice, tuple[int, int]]]:
    """Each stretch of a side, what it reaches, and how far that would lie beyond both edges."""
    for start in range(0, side, length):
        end = min(start + length, side)
        beyond = max(radius - start, 0), max(end + radius - side, 0)
        yield slice(start, end), slice(max(start - radius, 0), end + radius), beyond
