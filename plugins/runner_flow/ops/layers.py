"""Drop-in replacements for flownet2-pytorch's three CUDA layers, in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor, nn

from runner import UserError
from runner_flow.ops.correlation import correlate
from runner_flow.ops.warping import length, warp


class Correlation(nn.Module):
    """FlowNetC's correlation layer: compares patches of two feature maps at each displacement.

    Args:
        pad_size: The zero padding of the maps. Below `max_displacement`, the output shrinks.
        kernel_size: The side of a patch.
        max_displacement: The search range in each direction.
        stride1: The distance between patches of the first map.
        stride2: The distance between displacements.
        corr_multiply: Must be 1, which means that features are multiplied.
    """

    def __init__(
        self,
        pad_size: int = 0,
        kernel_size: int = 1,
        max_displacement: int = 0,
        stride1: int = 1,
        stride2: int = 2,
        corr_multiply: int = 1,
    ) -> None:
        super().__init__()
        if corr_multiply != 1 or kernel_size < 1 or kernel_size % 2 == 0:
            raise UserError("Correlation needs corr_multiply 1 and an odd kernel_size")
        self.pad_size, self.kernel_size = pad_size, kernel_size
        self.max_displacement, self.stride1, self.stride2 = max_displacement, stride1, stride2

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        volume = correlate(input1, input2, self.max_displacement // self.stride2, self.stride2)
        margin = self.pad_size - self.max_displacement
        if margin != 0:  # a negative margin crops
            volume = F.pad(volume, [margin] * 4)
        if self.kernel_size > 1 or self.stride1 > 1:
            volume = F.avg_pool2d(volume, self.kernel_size, self.stride1)
        return volume


class Resample2d(nn.Module):
    """Warps an image by a flow, bilinearly or to the nearest pixel."""

    def __init__(self, kernel_size: int = 1, bilinear: bool = True) -> None:
        super().__init__()
        if kernel_size != 1:
            raise UserError(f"Resample2d supports only kernel_size 1, not {kernel_size}")
        self.kernel_size, self.bilinear = kernel_size, bilinear

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return warp(input1, input2 if self.bilinear else (input2 + 0.5).floor())


class ChannelNorm(nn.Module):
    """Computes the Euclidean norm over channels."""

    def __init__(self, norm_deg: int = 2) -> None:
        super().__init__()
        if norm_deg != 2:
            raise UserError(f"ChannelNorm supports only norm_deg 2, not {norm_deg}")
        self.norm_deg = norm_deg

    def forward(self, input1: Tensor) -> Tensor:
        return length(input1)
