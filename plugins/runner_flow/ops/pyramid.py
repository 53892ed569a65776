"""RAFT's look-up of how well cells match, from stored products or from new ones."""

from collections.abc import Iterator
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_flow.ops.cpu_fastpath import infers_on_a_cpu

#: Cells that are matched together. Smaller blocks waste fewer products, but take more calls.
_BLOCK = (16, 32)


class CorrelationPyramid:
    """Every cell of one feature map against every cell of another, at several scales, in fp32."""

    def __init__(self, first: Tensor, second: Tensor, levels: int) -> None:
        cells = _scaled_cells(first).flatten(1, 2)
        with torch.autocast(first.device.type, enabled=False):
            self._volumes = [
                _products(cells, level.flatten(2)).view(-1, 1, *level.shape[2:])
                for level in _halvings(second, levels)
            ]

    def look_up(self, flow: Tensor, radius: int) -> Tensor:
        """A window on each level around where `flow` points, zero outside the map.

        Returns B×(levels·(2·radius + 1)²)×H×W. The x offset is the slower index, which is what
        published weights expect.
        """
        centres = _targets(flow)
        found = [
            _windows(volume, centres / 2**level, radius)
            for level, volume in enumerate(self._volumes)
        ]
        return torch.cat(found, -1).permute(0, 3, 1, 2)


class OnDemandPyramid:
    """The look-ups of `CorrelationPyramid`, in memory that grows with the area, not its square.

    Neighbours mostly point to neighbours, so a block of cells is multiplied only with the box
    that its windows cover.
    """

    def __init__(self, first: Tensor, second: Tensor, levels: int) -> None:
        self._cells = _scaled_cells(first)
        self._levels = [
            level.permute(0, 2, 3, 1).contiguous() for level in _halvings(second, levels)
        ]

    def look_up(self, flow: Tensor, radius: int) -> Tensor:
        centres = _targets(flow).nan_to_num(-1e6, 1e6, -1e6)
        found = centres.new_zeros(*centres.shape[:3], len(self._levels), (2 * radius + 1) ** 2)
        with torch.autocast(flow.device.type, enabled=False):
            for block, (left, top, right, bottom) in _blocks(centres):
                cells = self._cells[block].flatten(0, 1)
                for level, features in enumerate(self._levels):
                    columns = _covered(left, right, level, radius)
                    rows = _covered(top, bottom, level, radius)
                    box = features[block[0], rows, columns]
                    if box.numel():
                        volume = (cells @ box.flatten(0, 1).T).view(-1, 1, *box.shape[:2])
                        places = centres[block] / 2**level
                        places[..., 0] -= columns.start
                        places[..., 1] -= rows.start
                        found[block][:, :, level] = _windows(volume, places, radius)
        return found.flatten(3).permute(0, 3, 1, 2)


def _products(cells: Tensor, others: Tensor) -> Tensor:
    """`cells @ others`. As a convolution it is twice as quick where MKL lags, as on AMD."""
    if len(cells) > 1 or not infers_on_a_cpu(cells):
        return cells @ others
    picture = cells.contiguous()[:, None].permute(0, 3, 1, 2)
    return F.conv2d(picture, others[0].T[:, :, None, None]).permute(0, 2, 3, 1).contiguous()


def _scaled_cells(features: Tensor) -> Tensor:
    return features.float().permute(0, 2, 3, 1) / features.shape[1] ** 0.5


def _halvings(features: Tensor, levels: int) -> list[Tensor]:
    """Pooling the features gives what pooling the products would, and is far cheaper."""
    maps = [features.float()]
    while len(maps) < levels:
        maps.append(F.avg_pool2d(maps[-1], [min(2, side) for side in maps[-1].shape[2:]]))
    return maps


def _targets(flow: Tensor) -> Tensor:
    """B×H×W×2: the x and y that each cell points to."""
    rows, columns = (torch.arange(n, device=flow.device, dtype=flow.dtype) for n in flow.shape[2:])
    return torch.stack([flow[:, 0] + columns, flow[:, 1] + rows[:, None]], -1)


def _windows(volume: Tensor, centres: Tensor, radius: int) -> Tensor:
    """From an N×1×h×w volume, the values around each of N centres."""
    steps = torch.arange(-radius, radius + 1, device=centres.device, dtype=centres.dtype)
    x, y = centres.reshape(-1, 2, 1).nan_to_num(-1e6, 1e6, -1e6).unbind(1)
    # Measured from the map's edge, not its first centre: a level may be one cell wide.
    x, y = (2 * (x + steps) + 1) / volume.shape[3] - 1, (2 * (y + steps) + 1) / volume.shape[2] - 1
    # With x and y in planes of their own, which is far quicker to fill than pairs.
    grid = torch.stack(torch.broadcast_tensors(x[:, :, None], y[:, None]), 1).permute(0, 2, 3, 1)
    sampled = F.grid_sample(volume, grid, align_corners=False)
    return sampled.view(*centres.shape[:-1], -1)


def _blocks(centres: Tensor) -> Iterator[tuple[tuple[int, slice, slice], list[float]]]:
    """Each block's index, with the least x and y that it points to and then the greatest."""
    signed = torch.cat([-centres, centres], -1).permute(0, 3, 1, 2)
    extremes = F.max_pool2d(signed, _BLOCK, ceil_mode=True).permute(0, 2, 3, 1)
    bounds = (extremes * extremes.new_tensor([-1, -1, 1, 1])).tolist()  # a GPU is awaited once
    for sample, row, column in product(*map(range, extremes.shape[:3])):
        rows = slice(row * _BLOCK[0], (row + 1) * _BLOCK[0])
        columns = slice(column * _BLOCK[1], (column + 1) * _BLOCK[1])
        yield (sample, rows, columns), bounds[sample][row][column]


def _covered(least: float, greatest: float, level: int, radius: int) -> slice:
    start, end = int(least // 2**level) - radius, int(greatest // 2**level) + radius + 2
    return slice(max(start, 0), max(end, 0))
