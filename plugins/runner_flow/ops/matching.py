"""Finding where features of unit length have gone: nearby, or anywhere in the frame."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BLOCK = 8


def unit_length(features: Tensor) -> Tensor:
    return features * (features.square().sum(dim=-3, keepdim=True) + 1e-4).rsqrt()


class Window(nn.Module):
    """`correlate` as a sum, in a few large operations. That suits few channels, and a GPU."""

    picks: Tensor
    steps: Tensor

    def __init__(self, radius: int) -> None:
        super().__init__()
        self.radius = radius
        side, cells, steps = _BLOCK + 2 * radius, torch.arange(_BLOCK), torch.arange(2 * radius + 1)
        y, x, dy, dx = torch.meshgrid(cells, cells, steps, steps, indexing="ij")
        picks = ((y + dy) * side + x + dx).view(_BLOCK**2, -1)
        self.register_buffer("picks", picks, persistent=False)
        shifts = torch.cartesian_prod(steps, steps).flip(1) - radius
        self.register_buffer("steps", shifts, persistent=False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """B×(2·radius + 1)²×H×W products, with dy as the slower index, and zero outside."""
        (height, width), radius = first.shape[-2:], self.radius
        below, beside, side = -height % _BLOCK, -width % _BLOCK, _BLOCK + 2 * radius
        own = first.permute(0, 2, 3, 1)
        own = F.pad(own, (0, 0, 0, beside, 0, below)) if below or beside else own
        own = own.unflatten(2, (-1, _BLOCK)).unflatten(1, (-1, _BLOCK)).transpose(2, 3)
        margins = (0, 0, radius, radius + beside, radius, radius + below)
        near = (
            F.pad(second.permute(0, 2, 3, 1), margins)
            .unfold(1, side, _BLOCK)
            .unfold(2, side, _BLOCK)
        )
        products = own.flatten(3, 4) @ near.permute(0, 1, 2, 4, 5, 3).flatten(3, 4).mT
        windows = products.gather(-1, self.picks.expand(*products.shape[:3], -1, -1))
        cells = windows.unflatten(3, (_BLOCK, _BLOCK)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return cells[:, :height, :width].permute(0, 3, 1, 2)

    def mean_shift(self, logits: Tensor) -> Tensor:
        """The soft argmax: B×2×H×W of (dx, dy)."""
        belief = logits.permute(0, 2, 3, 1).softmax(-1)
        return (belief @ self.steps.to(belief.dtype)).permute(0, 3, 1, 2)


class Level:
    """Both frames' features at one stride, given as one batch. Flow is in its cells."""

    def __init__(self, features: Tensor) -> None:
        features = features.unflatten(0, (2, -1))
        # What all cells have in common would only make them look alike.
        centred = features - features[..., ::2, ::2].mean((0, 3, 4), keepdim=True)
        self.here, there = unit_length(centred)
        # grid_sample wants each channel in one piece, and matrix products each cell.
        self._there, self._there_by_cell = there.contiguous(), there
        rows, columns = (
            torch.arange(side, device=features.device, dtype=features.dtype)
            for side in features.shape[-2:]
        )
        places = torch.stack(torch.meshgrid(columns, rows, indexing="xy"))
        self._half_size = (places[:, -1:, -1:] + 1) / 2
        self._places = places + 0.5 - self._half_size
        self._home = self._places / self._half_size

    def in_grid_units(self, flow: Tensor) -> Tensor:
        # grid_sample's backward pass on a CPU writes out of bounds at a NaN coordinate.
        return (flow / self._half_size).nan_to_num(4, 4, -4)

    def overshoot(self, flow: Tensor) -> Tensor:
        """How far beyond the frame's edge the flow ends, in x and in y. It is negative inside."""
        return (self._places + flow).abs() - self._half_size

    def seen_along(self, flow: Tensor) -> Tensor:
        """Frame 2's features where the flow ends, and zeros outside."""
        return unit_length(self._sampled(flow[:, None])[:, :, 0])

    def scores(self, flows: Tensor) -> Tensor:
        """B×K×h×w similarities for B×K×2×h×w flows."""
        return (self._sampled(flows) * self.here.contiguous()[:, :, None]).sum(1)

    def best_match(self, sharpness: Tensor) -> tuple[Tensor, Tensor]:
        """The flow to the soft argmax over all of frame 2, and how widely its matches scatter."""
        channels, height, width = self.here.shape[1:]
        moments = torch.cat([self._places, self._places.square().sum(0, keepdim=True)])
        # With values as wide as the keys, attention never holds all pairs of cells at once.
        values = F.pad(moments.flatten(1).mT, (0, channels - 3)).contiguous()
        queries, keys = (
            each.permute(0, 2, 3, 1).flatten(1, 2)[:, None].contiguous()
            for each in (self.here * sharpness, self._there_by_cell)
        )
        means = F.scaled_dot_product_attention(queries, keys, values.expand_as(keys), scale=1.0)
        place, square = means[:, 0, :, :3].mT.unflatten(2, (height, width)).split([2, 1], 1)
        variance = (square - place.square().sum(1, keepdim=True)).detach()
        return place - self._places, variance / 4

    def _sampled(self, flows: Tensor) -> Tensor:
        grids = (self._home + self.in_grid_units(flows)).permute(0, 1, 3, 4, 2)
        found = F.grid_sample(self._there, grids.flatten(1, 2), align_corners=False)
        return found.unflatten(2, grids.shape[1:3])
