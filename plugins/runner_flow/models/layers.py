"""Layers that RAFT and its successors share."""

import torch
from torch import Tensor, nn

from runner_flow.ops.concat import Concat


def same_conv(
    in_channels: int,
    out_channels: int,
    kernel: int | tuple[int, int],
    stride: int = 1,
    bias: bool = True,
) -> nn.Conv2d:
    """Make a convolution with half the kernel size as padding."""
    height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
    padding = (height // 2, width // 2)
    return nn.Conv2d(in_channels, out_channels, kernel, stride, padding, bias=bias)


def head(in_channels: int, out_channels: int, kernel: int) -> nn.Sequential:
    """Make a prediction head: a 3×3 convolution to twice the width, a ReLU and an output layer."""
    width = 2 * in_channels
    return nn.Sequential(
        same_conv(in_channels, width, 3), nn.ReLU(), same_conv(width, out_channels, kernel)
    )


def init_encoder(encoder: nn.Module) -> None:
    """Initialise an encoder's convolutions as a ResNet's are."""
    for layer in encoder.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")


class MotionEncoder(nn.Module):
    """Encodes the looked-up correlations and the current flow into motion features.

    Args:
        correlation_dim: The channels of the looked-up correlations.
        out_channels: The channels of the result, of which the last are the flow itself.
        flow_channels: 2, or 4 for two flows.
        small: Use RAFTSmall's narrower layers.
    """

    def __init__(
        self, correlation_dim: int, out_channels: int, flow_channels: int = 2, small: bool = False
    ) -> None:
        super().__init__()
        match_dim, flow_dim = (96, 32) if small else (3 * out_channels // 2, out_channels // 2)
        self.convc1 = same_conv(correlation_dim, match_dim if small else 2 * out_channels, 1)
        self.convc2 = None if small else same_conv(2 * out_channels, match_dim, 3)
        self.convf1 = same_conv(flow_channels, 2 * flow_dim, 7)
        self.convf2 = same_conv(2 * flow_dim, flow_dim, 3)
        self.conv = same_conv(match_dim + flow_dim, out_channels - flow_channels, 3)
        self.relu = nn.ReLU()
        self.concat = Concat()
        self.out_channels = out_channels

    def forward(self, correlation: Tensor, flow: Tensor) -> Tensor:
        match_features = self.relu(self.convc1(correlation))
        if self.convc2 is not None:
            match_features = self.relu(self.convc2(match_features))
        flow_features = self.relu(self.convf2(self.relu(self.convf1(flow))))
        motion = self.relu(self.conv(self.concat(match_features, flow_features)))
        return self.concat(motion, flow)


class ConvNeXtBlock(nn.Module):
    """A ConvNeXt block (Liu et al., CVPR 2022), then a 1×1 convolution to `out_channels`."""

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        self.dwconv = nn.Conv2d(channels, channels, 7, padding=3, groups=channels)
        self.norm = nn.LayerNorm(channels, eps=1e-6)
        self.pwconv1 = nn.Linear(channels, 4 * out_channels)
        self.gelu = nn.GELU()
        self.pwconv2 = nn.Linear(4 * out_channels, channels)
        self.gamma = nn.Parameter(torch.full((channels,), 1e-6))
        self.final = same_conv(channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.dwconv(x).permute(0, 2, 3, 1))
        y = self.gamma * self.pwconv2(self.gelu(self.pwconv1(y)))
        return self.final(x + y.permute(0, 3, 1, 2))
