"""Lucas and Kanade's step, which finds fractions of a pixel that coarse features cannot."""

import torch
import torch.nn.functional as F
from torch import Tensor

_SIDE = 4
#: A patch's error is taken to be at least this, for pictures with a variance of 1.
_GRAIN = 1e-4
#: Holds back the step along an edge, and where there is no texture.
_DAMPING = 6.0


class Patches:
    """Two B×1×H×W grey pictures, in cells of 4×4 pixels. Flow is in those cells."""

    def __init__(self, first: Tensor, second: Tensor) -> None:
        self.first, self.second = F.pixel_unshuffle(first, _SIDE), second
        padded = F.pad(first, (1, 1, 1, 1), mode="replicate")
        across = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
        down = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
        slopes = F.pixel_unshuffle(torch.stack([across, down], 1), _SIDE)
        # Without their mean, a change of brightness has no effect.
        self.slopes = (slopes - slopes.mean(2, keepdim=True)) * (_SIDE / 2)
        skew = (self.slopes[:, :1] * self.slopes[:, 1:]).mean(2)
        self.texture = torch.cat([self.slopes.square().mean(2), skew], 1)  # xx, yy, xy
        rows, columns = (
            (torch.arange(side, device=first.device, dtype=first.dtype) * 2 + 1) / side - 1
            for side in first.shape[-2:]
        )
        pixels = torch.stack(torch.meshgrid(columns, rows, indexing="xy"))
        self.pixels = F.pixel_unshuffle(pixels[:, None], _SIDE)

    def steps(self, flow: Tensor, moved: Tensor) -> tuple[Tensor, Tensor]:
        """B×4×h×w steps, by each cell alone and by 3×3 of them, and B×4×h×w signs of their worth.

        `moved` is the flow in the units of `grid_sample`.
        """
        grid = (self.pixels + moved[:, :, None]).flatten(2, 3).permute(0, 2, 3, 1)
        seen = F.grid_sample(self.second, grid, padding_mode="border", align_corners=False)
        errors = self.first - seen.view_as(self.first)
        misfit = (errors - errors.mean(1, keepdim=True)).square().mean(1, keepdim=True) + _GRAIN
        texture, pull = self.texture / misfit, (self.slopes * errors[:, None]).mean(2) / misfit
        # Neighbours have flows of their own, so what is pooled is where each wants to end up.
        pooled = F.avg_pool2d(torch.cat([texture, pull + _times(texture, flow)], 1), 3, 1, 1)
        wide_texture, aim = pooled.split([3, 2], 1)
        wide = _solved(wide_texture, aim - _times(wide_texture, flow))
        worth = torch.cat([texture / 200, misfit.log() / 4 + 1], 1)
        return torch.cat([_solved(texture, pull), wide], 1), worth


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return matrix[:, :2] * vector + matrix[:, 2:] * vector.flip(1)


def _solved(matrix: Tensor, vector: Tensor) -> Tensor:
    diagonal, skew = matrix[:, :2] * 1.01 + _DAMPING, matrix[:, 2:]
    determinant = diagonal[:, :1] * diagonal[:, 1:] - skew.square()
    return (diagonal.flip(1) * vector - skew * vector.flip(1)) / determinant
