"""Local and global matching of L2-normalised features, for TinyFlow.

A cell is one position of a feature map.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner_flow.ops.cpu_fastpath import is_cpu_inference
from runner_flow.ops.feature_sampling import FeatureSampler

#: The side of the square blocks of cells that share one matrix product.
_BLOCK = 8
_BLOCKS_PER_CHUNK = 40


def l2_normalise(features: Tensor) -> Tensor:
    """Normalise ...×C×H×W features to unit length along the channels."""
    return features * (features.square().sum(dim=-3, keepdim=True) + 1e-4).rsqrt()


class LocalCorrelation(nn.Module):
    """A local cost volume: each feature's dot products with the other map's, within `radius`.

    Unlike `correlate`, it sums over the channels and does not average. It uses a few large
    operations, which is faster for few channels and on a GPU.
    """

    indices: Tensor
    offsets: Tensor

    def __init__(self, radius: int) -> None:
        super().__init__()
        self.radius = radius
        side = _BLOCK + 2 * radius
        cells, steps = torch.arange(_BLOCK), torch.arange(2 * radius + 1)
        y, x, dy, dx = torch.meshgrid(cells, cells, steps, steps, indexing="ij")
        # The position of each cell's window in its block's flattened search region.
        indices = ((y + dy) * side + x + dx).view(_BLOCK**2, -1)
        self.register_buffer("indices", indices, persistent=False)
        offsets = torch.cartesian_prod(steps, steps).flip(1) - radius
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the B×(2·radius + 1)²×H×W cost volume of two B×C×H×W feature maps.

        The channels are the offsets (dy, dx) in row-major order. Offsets outside the map give 0.
        """
        height, width = first.shape[-2:]
        radius, side = self.radius, _BLOCK + 2 * self.radius
        pad_bottom, pad_right = -height % _BLOCK, -width % _BLOCK
        blocks = first.permute(0, 2, 3, 1)
        if pad_bottom or pad_right:
            blocks = F.pad(blocks, (0, 0, 0, pad_right, 0, pad_bottom))
        blocks = blocks.unflatten(2, (-1, _BLOCK)).unflatten(1, (-1, _BLOCK)).transpose(2, 3)
        padding = (0, 0, radius, radius + pad_right, radius, radius + pad_bottom)
        regions = F.pad(second.permute(0, 2, 3, 1), padding)
        regions = regions.unfold(1, side, _BLOCK).unfold(2, side, _BLOCK)
        if is_cpu_inference(first):  # A few rows at a time, the products stay in the cache.
            rows = max(_BLOCKS_PER_CHUNK // blocks.shape[2], 1)
            chunks = map(self._windows, blocks.split(rows, 1), regions.split(rows, 1))
            windows = torch.cat(list(chunks), 1)
        else:
            windows = self._windows(blocks, regions)
        cells = windows.unflatten(3, (_BLOCK, _BLOCK)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return cells[:, :height, :width].permute(0, 3, 1, 2)

    def _windows(self, blocks: Tensor, regions: Tensor) -> Tensor:
        """Multiply each block with its whole search region, and pick out each cell's window."""
        products = blocks.flatten(3, 4) @ regions.permute(0, 1, 2, 4, 5, 3).flatten(3, 4).mT
        return products.gather(-1, self.indices.expand(*products.shape[:3], -1, -1))

    def soft_argmax(self, logits: Tensor) -> Tensor:
        """Turn B×(2·radius + 1)²×H×W matching logits into the B×2×H×W expected offset (dx, dy)."""
        probabilities = logits.permute(0, 2, 3, 1).softmax(-1)
        return (probabilities @ self.offsets.to(probabilities.dtype)).permute(0, 3, 1, 2)


class FeaturePair:
    """Holds the L2-normalised feature maps of two frames, and matches or warps between them.

    The methods take and return flow in pixels of the feature map, and not of the frames.

    Args:
        features: 2B×C×h×w features: all first frames, then all second frames.
    """

    def __init__(self, features: Tensor) -> None:
        features = features.unflatten(0, (2, -1))
        # A component that all cells have in common would only make them look alike.
        centred = features - features[..., ::2, ::2].mean((0, 3, 4), keepdim=True)
        self.first, second = l2_normalise(centred)
        self._sampler = FeatureSampler(second) if is_cpu_inference(second) else None
        # grid_sample is faster on channels-first features, and matrix products on channels-last.
        self._second = second if self._sampler else second.contiguous()
        self._second_channels_last = second
        rows, columns = (
            torch.arange(side, device=features.device, dtype=features.dtype)
            for side in features.shape[-2:]
        )
        coords = torch.stack(torch.meshgrid(columns, rows, indexing="xy"))
        self._half_size = (coords[:, -1:, -1:] + 1) / 2
        self._coords = coords + 0.5 - self._half_size  # measured from the frame's centre
        self._identity_grid = self._coords / self._half_size

    def to_grid_units(self, flow: Tensor) -> Tensor:
        """Convert flow from feature-map pixels to the normalised units of `grid_sample`."""
        grid_flow = flow / self._half_size
        # grid_sample's backward pass on a CPU writes out of bounds at a NaN coordinate. An exported
        # model has no such pass, and OpenVINO computes `nan_to_num` wrongly here.
        return grid_flow.nan_to_num(4, 4, -4) if torch.is_grad_enabled() else grid_flow

    def overshoot(self, flow: Tensor) -> Tensor:
        """Return how far each flow vector ends outside the feature map, as B×2×h×w (x, y).

        The distance is negative if the vector ends inside.
        """
        return (self._coords + flow).abs() - self._half_size

    def warp_second(self, flow: Tensor) -> Tensor:
        """Warp frame 2's features back to frame 1 by `flow`, zero-padded, and normalise them."""
        return l2_normalise(self._sample_second(flow[:, None])[:, :, 0])

    def similarities(self, flows: Tensor) -> Tensor:
        """Score K candidate flows, B×K×2×h×w, by feature similarity, and return B×K×h×w.

        A score is the dot product of frame 1's feature with frame 2's where the candidate points.
        """
        first = self.first if self._sampler else self.first.contiguous()  # the samples' layout
        return (self._sample_second(flows) * first[:, :, None]).sum(1)

    def global_match(self, logit_scale: Tensor) -> tuple[Tensor, Tensor]:
        """Estimate flow by matching each position of frame 1 against all positions of frame 2.

        The match is the mean position under a softmax of the similarities times `logit_scale`.
        Returns the B×2×h×w flow, and its B×1×h×w uncertainty: the position's variance divided by 4.
        """
        channels, height, width = self.first.shape[1:]
        moments = torch.cat([self._coords, self._coords.square().sum(0, keepdim=True)])
        # Padding the values to the keys' width lets attention skip storing the all-pairs matrix.
        values = F.pad(moments.flatten(1).mT, (0, channels - 3)).contiguous()
        queries, keys = (
            features.permute(0, 2, 3, 1).flatten(1, 2)[:, None].contiguous()
            for features in (self.first * logit_scale, self._second_channels_last)
        )
        means = F.scaled_dot_product_attention(queries, keys, values.expand_as(keys), scale=1.0)
        mean, mean_square = means[:, 0, :, :3].mT.unflatten(2, (height, width)).split([2, 1], 1)
        variance = (mean_square - mean.square().sum(1, keepdim=True)).detach()
        return mean - self._coords, variance / 4

    def _sample_second(self, flows: Tensor) -> Tensor:
        if self._sampler:
            return self._sampler(flows)
        grids = (self._identity_grid + self.to_grid_units(flows)).permute(0, 1, 3, 4, 2)
        sampled = F.grid_sample(self._second, grids.flatten(1, 2), align_corners=False)
        return sampled.unflatten(2, grids.shape[1:3])
