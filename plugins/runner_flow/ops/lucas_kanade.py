"""Lucas-Kanade steps, which find the subpixel motion that coarse features cannot resolve."""

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_flow.ops.patch_errors import PATCH, patch_grid, warp_patches

#: The noise floor that is added to a patch's squared error, for images with a variance of 1.
_MIN_ERROR = 1e-4
#: Damping keeps steps small along an edge, and where there is no texture.
_DAMPING = 6.0


class LucasKanade:
    """Computes Lucas-Kanade flow updates between two B×1×H×W grey images, one per 4×4 patch.

    A flow or an update of 1 means one patch, which is 4 pixels.
    """

    def __init__(self, first: Tensor, second: Tensor) -> None:
        self.first = F.pixel_unshuffle(first, PATCH)
        self.second = second
        padded = F.pad(first, (1, 1, 1, 1), mode="replicate")
        dx = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
        dy = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
        gradients = F.pixel_unshuffle(torch.stack([dx, dy], 1), PATCH)
        # Subtracting each patch's mean gradient makes the step invariant to brightness changes.
        self.gradients = (gradients - gradients.mean(2, keepdim=True)) * (PATCH / 2)
        xy = (self.gradients[:, :1] * self.gradients[:, 1:]).mean(2)
        self.structure_tensor = torch.cat([self.gradients.square().mean(2), xy], 1)  # xx, yy, xy
        self.identity_grid = patch_grid(first)

    def steps(self, flow: Tensor, grid_flow: Tensor) -> tuple[Tensor, Tensor]:
        """Compute two flow updates per patch: from the patch alone, and from its 3×3 neighbours.

        Args:
            flow: The current B×2×h×w flow.
            grid_flow: The same flow in the normalised units of `grid_sample`.

        Returns:
            Both (u, v) updates as B×4×h×w, and B×4×h×w confidence features (texture and error).
        """
        residuals = self.first - warp_patches(self.second, self.identity_grid, grid_flow)
        error = (residuals - residuals.mean(1, keepdim=True)).square().mean(1, keepdim=True)
        error = error + _MIN_ERROR
        # The normal equations, matrix · step = rhs, with each patch weighted by 1 / error.
        matrix = self.structure_tensor / error
        rhs = (self.gradients * residuals[:, None]).mean(2) / error
        # Neighbours have different flows, so the equations are pooled for flow + step.
        pooled = F.avg_pool2d(torch.cat([matrix, rhs + _matvec(matrix, flow)], 1), 3, 1, 1)
        pooled_matrix, pooled_rhs = pooled.split([3, 2], 1)
        pooled_step = _solve(pooled_matrix, pooled_rhs - _matvec(pooled_matrix, flow))
        quality = torch.cat([matrix / 200, error.log() / 4 + 1], 1)
        return torch.cat([_solve(matrix, rhs), pooled_step], 1), quality


def _matvec(matrix: Tensor, vector: Tensor) -> Tensor:
    """Multiply symmetric 2×2 matrices, given as channels (xx, yy, xy), by vectors."""
    return matrix[:, :2] * vector + matrix[:, 2:] * vector.flip(1)


def _solve(matrix: Tensor, vector: Tensor) -> Tensor:
    """Solve damped symmetric 2×2 systems, whose matrices are given as channels (xx, yy, xy)."""
    diagonal, xy = matrix[:, :2] * 1.01 + _DAMPING, matrix[:, 2:]
    determinant = diagonal[:, :1] * diagonal[:, 1:] - xy.square()
    return (diagonal.flip(1) * vector - xy * vector.flip(1)) / determinant
