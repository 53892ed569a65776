"""RAFT's all-pairs correlation pyramid, either stored or computed on demand."""

from collections.abc import Iterator
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_flow.ops.cpu_fastpath import is_cpu_inference

#: The height and width of the blocks of cells that share one on-demand matrix product.
#: Smaller blocks waste fewer products, but take more calls.
_BLOCK = (16, 32)


class CorrelationPyramid:
    """RAFT's all-pairs correlation volume of two feature maps, stored in fp32 at several scales."""

    def __init__(self, first: Tensor, second: Tensor, levels: int) -> None:
        queries = _scaled_queries(first).flatten(1, 2)
        with torch.autocast(first.device.type, enabled=False):
            self._volumes = [
                _matmul(queries, level.flatten(2)).view(-1, 1, *level.shape[2:])
                for level in _feature_pyramid(second, levels)
            ]

    def look_up(self, flow: Tensor, radius: int) -> Tensor:
        """Sample a window of correlations at each level, around where `flow` points.

        Returns B×(levels·(2·radius + 1)²)×H×W, with zeros outside the map. The x offset is the
        slower index, as published weights expect.
        """
        centres = _end_points(flow)
        windows = [
            _sample_windows(volume, centres / 2**level, radius)
            for level, volume in enumerate(self._volumes)
        ]
        return torch.cat(windows, -1).permute(0, 3, 1, 2)


class OnDemandPyramid:
    """A `CorrelationPyramid` whose memory is linear in the image area, and not quadratic.

    It computes correlations at each look-up. Flow is mostly smooth, so each block of `first` is
    multiplied only with the bounding box of its look-up windows in `second`.
    """

    def __init__(self, first: Tensor, second: Tensor, levels: int) -> None:
        self._queries = _scaled_queries(first)
        self._levels = [
            level.permute(0, 2, 3, 1).contiguous() for level in _feature_pyramid(second, levels)
        ]

    def look_up(self, flow: Tensor, radius: int) -> Tensor:
        """Return the same windows of correlations as `CorrelationPyramid.look_up`."""
        centres = _end_points(flow).nan_to_num(-1e6, 1e6, -1e6)
        windows = centres.new_zeros(*centres.shape[:3], len(self._levels), (2 * radius + 1) ** 2)
        with torch.autocast(flow.device.type, enabled=False):
            for block, (left, top, right, bottom) in _blocks_with_bounds(centres):
                queries = self._queries[block].flatten(0, 1)
                for level, features in enumerate(self._levels):
                    columns = _covered_range(left, right, level, radius)
                    rows = _covered_range(top, bottom, level, radius)
                    box = features[block[0], rows, columns]
                    if box.numel():
                        volume = (queries @ box.flatten(0, 1).T).view(-1, 1, *box.shape[:2])
                        box_centres = centres[block] / 2**level
                        box_centres[..., 0] -= columns.start
                        box_centres[..., 1] -= rows.start
                        windows[block][:, :, level] = _sample_windows(volume, box_centres, radius)
        return windows.flatten(3).permute(0, 3, 1, 2)


def pyramid_bytes(height: int, width: int, levels: int) -> int:
    """Estimate the bytes of a `CorrelationPyramid` of two feature maps of this size."""
    finest = 4 * (height * width) ** 2  # in fp32
    return finest if levels == 1 else finest * 4 // 3  # The coarser levels add a third.


def _matmul(queries: Tensor, keys: Tensor) -> Tensor:
    """Compute `queries @ keys`, as a 1×1 convolution for a single sample in CPU inference.

    The convolution is twice as fast on CPUs where MKL is slow, such as AMD's.
    """
    if len(queries) > 1 or not is_cpu_inference(queries):
        return queries @ keys
    image = queries.contiguous()[:, None].permute(0, 3, 1, 2)
    return F.conv2d(image, keys[0].T[:, :, None, None]).permute(0, 2, 3, 1).contiguous()


def _scaled_queries(features: Tensor) -> Tensor:
    """Convert B×C×H×W features to B×H×W×C in fp32, divided by the square root of C."""
    return features.float().permute(0, 2, 3, 1) / features.shape[1] ** 0.5


def _feature_pyramid(features: Tensor, levels: int) -> list[Tensor]:
    """Return `levels` feature maps, each average-pooled to half the size of the one before.

    Correlating with pooled features equals pooling the correlations, and is far cheaper.
    """
    pyramid = [features.float()]
    while len(pyramid) < levels:
        kernel = [min(2, side) for side in pyramid[-1].shape[2:]]
        pyramid.append(F.avg_pool2d(pyramid[-1], kernel))
    return pyramid


def _end_points(flow: Tensor) -> Tensor:
    """Return the B×H×W×2 coordinates (x + u, y + v) that a B×2×H×W flow points to."""
    rows, columns = (torch.arange(n, device=flow.device, dtype=flow.dtype) for n in flow.shape[2:])
    return torch.stack([flow[:, 0] + columns, flow[:, 1] + rows[:, None]], -1)


def _sample_windows(volume: Tensor, centres: Tensor, radius: int) -> Tensor:
    """Sample an N×1×h×w volume bilinearly, in a window around each of N centres."""
    offsets = torch.arange(-radius, radius + 1, device=centres.device, dtype=centres.dtype)
    x, y = centres.reshape(-1, 2, 1).nan_to_num(-1e6, 1e6, -1e6).unbind(1)
    # align_corners=True would divide by zero on a level that is one cell wide.
    x = (2 * (x + offsets) + 1) / volume.shape[3] - 1
    y = (2 * (y + offsets) + 1) / volume.shape[2] - 1
    # Separate planes for x and y are far faster to fill than interleaved pairs.
    grid = torch.stack(torch.broadcast_tensors(x[:, :, None], y[:, None]), 1).permute(0, 2, 3, 1)
    sampled = F.grid_sample(volume, grid, align_corners=False)
    return sampled.view(*centres.shape[:-1], -1)


def _blocks_with_bounds(centres: Tensor) -> Iterator[tuple[tuple[int, slice, slice], list[float]]]:
    """Split the B×H×W×2 points `centres` into blocks, and yield each index and bounding box.

    The index is (sample, rows, columns), and the box is [min x, min y, max x, max y].
    """
    signed = torch.cat([-centres, centres], -1).permute(0, 3, 1, 2)
    extremes = F.max_pool2d(signed, _BLOCK, ceil_mode=True).permute(0, 2, 3, 1)
    bounds = (extremes * extremes.new_tensor([-1, -1, 1, 1])).tolist()  # one GPU sync for all
    for sample, row, column in product(*map(range, extremes.shape[:3])):
        rows = slice(row * _BLOCK[0], (row + 1) * _BLOCK[0])
        columns = slice(column * _BLOCK[1], (column + 1) * _BLOCK[1])
        yield (sample, rows, columns), bounds[sample][row][column]


def _covered_range(low: float, high: float, level: int, radius: int) -> slice:
    """Return the rows or columns of a pyramid `level` that a block's look-up windows can read.

    `low` and `high` bound the windows' centres, in the coordinates of level 0.
    """
    start, end = int(low // 2**level) - radius, int(high // 2**level) + radius + 2
    return slice(max(start, 0), max(end, 0))
