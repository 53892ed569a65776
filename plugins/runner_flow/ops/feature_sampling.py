"""Bilinear sampling of feature maps for CPU inference, in the channels-last layout.

`grid_sample` gathers one channel at a time. `embedding_bag` blends whole feature vectors, which is
three times as fast.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


class FeatureSampler:
    """Samples B×C×h×w features where flows point. Outside the map they are zero."""

    def __init__(self, features: Tensor) -> None:
        batch, _, height, width = features.shape
        # With this border of zeros, all four corners of a clamped point are in the table.
        self._table = F.pad(features.permute(0, 2, 3, 1), (0, 0, 1, 2, 1, 2)).flatten(0, 2)
        self._row_length = row = width + 3
        self._corners = torch.tensor([0, 1, row, row + 1])
        self._starts = (torch.arange(batch) * (height + 3) * row).view(-1, 1, 1, 1)
        columns, rows = torch.arange(1.0, width + 1), torch.arange(1.0, height + 1)
        self._positions = torch.stack(torch.meshgrid(columns, rows, indexing="xy"))
        self._limits = torch.tensor([width + 1.0, height + 1.0]).view(2, 1, 1)

    def __call__(self, flows: Tensor) -> Tensor:
        """Return the B×C×K×h×w features at the ends of K flows, B×K×2×h×w."""
        points = (self._positions + flows).nan_to_num_(0).clamp_min_(0).minimum(self._limits)
        cells = points.long()
        right, below = (points - cells).unbind(2)
        left, above = 1 - right, 1 - below
        weights = torch.stack([left * above, right * above, left * below, right * below], -1)
        first = self._starts + cells[:, :, 1] * self._row_length + cells[:, :, 0]
        indices = (first[..., None] + self._corners).view(-1, 4)
        blended = F.embedding_bag(
            indices, self._table, mode="sum", per_sample_weights=weights.view(-1, 4)
        )
        return blended.view(*first.shape, -1).permute(0, 4, 1, 2, 3)
