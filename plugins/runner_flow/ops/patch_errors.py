"""How well a flow explains the pixels, patch by patch."""

import torch
import torch.nn.functional as F
from torch import Tensor

#: The side of a patch, in pixels.
PATCH = 4
#: The noise floor that is added to a patch's variance, for images with a variance of 1.
_MIN_VARIANCE = 1e-4


class PatchErrors:
    """Compares each 4×4 patch of a B×1×H×W grey image with where a flow puts it in a second one.

    A flow has one vector for each patch, and a value of 1 means one patch.
    """

    def __init__(self, first: Tensor, second: Tensor) -> None:
        self._first, self._second = F.pixel_unshuffle(first, PATCH), second
        #: The logarithm of each patch's own variance, B×1×h×w.
        self.texture = _statistics(self._first)[0]
        self._identity_grid = patch_grid(first)

    def at_rest(self) -> tuple[Tensor, Tensor]:
        """Return what `after` does for zero flow."""
        return _statistics(self._first - F.pixel_unshuffle(self._second, PATCH))

    def after(self, grid_flow: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log variance and the absolute mean of each patch's differences, as B×1×h×w.

        The variance ignores a change of brightness. The flow is in the units of `grid_sample`.
        """
        return _statistics(self._first - warp_patches(self._second, self._identity_grid, grid_flow))


def patch_grid(image: Tensor) -> Tensor:
    """Return the `grid_sample` coordinates of an image's pixels by patch, as 2×16×h×w."""
    rows, columns = (
        (torch.arange(side, device=image.device, dtype=image.dtype) * 2 + 1) / side - 1
        for side in image.shape[-2:]
    )
    x, y = columns.view(-1, PATCH).T[:, None], rows.view(-1, PATCH).T[:, None, :, None]
    return torch.stack(torch.broadcast_tensors(x, y)).flatten(1, 2)


def warp_patches(image: Tensor, identity_grid: Tensor, grid_flow: Tensor) -> Tensor:
    """Sample each patch of a grey image where the B×2×h×w flow points, and return B×16×h×w."""
    grid = (identity_grid + grid_flow[:, :, None]).flatten(2, 3).permute(0, 2, 3, 1)
    warped = F.grid_sample(image, grid, padding_mode="border", align_corners=False)
    return warped[:, 0].unflatten(1, (PATCH**2, -1))


def _statistics(patches: Tensor) -> tuple[Tensor, Tensor]:
    mean = patches.mean(1, keepdim=True)
    return ((patches - mean).square_().mean(1, keepdim=True) + _MIN_VARIANCE).log(), mean.abs()
