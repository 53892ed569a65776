"""Residual blocks and the ResNet base class. Layers have torchvision's names."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn


class ConvSpec(NamedTuple):
    """The output channels, kernel size, stride and groups of one convolution."""

    channels: int
    kernel: int
    stride: int = 1
    groups: int = 1


#: Maps a stage's index and a block's stride to the convolutions of the block's residual branch.
Branch = Callable[[int, int], Sequence[ConvSpec]]


def conv(in_channels: int, layer: ConvSpec) -> nn.Conv2d:
    """Build a convolution with "same" padding, no bias and Kaiming initialisation."""
    channels, kernel, stride, groups = layer
    module = nn.Conv2d(
        in_channels, channels, kernel, stride, kernel // 2, groups=groups, bias=False
    )
    nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return module


def basic_branch(width: int) -> Branch:
    """Return the `Branch` of a basic block: two 3×3 convolutions. Widths double with each stage."""
    return lambda stage, stride: [
        ConvSpec(width * 2**stage, 3, stride),
        ConvSpec(width * 2**stage, 3),
    ]


def bottleneck_branch(inner_width: int, width: int, groups: int = 1) -> Branch:
    """Return the `Branch` of a bottleneck block: 1×1, 3×3, 1×1. Widths double with each stage."""
    return lambda stage, stride: [
        ConvSpec(inner_width * 2**stage, 1),
        ConvSpec(inner_width * 2**stage, 3, stride, groups),
        ConvSpec(width * 2**stage, 1),
    ]


class ResidualBlock(nn.Module):
    """A residual block: convolutions with BatchNorm and ReLU, added to a shortcut."""

    def __init__(self, in_channels: int, layers: Sequence[ConvSpec]) -> None:
        super().__init__()
        self._depth, channels = len(layers), in_channels
        for number, layer in enumerate(layers, start=1):
            self.add_module(f"conv{number}", conv(channels, layer))
            self.add_module(f"bn{number}", nn.BatchNorm2d(layer.channels))
            channels = layer.channels
        self.downsample: nn.Module = nn.Identity()
        stride = max(layer.stride for layer in layers)
        if (stride, channels) != (1, in_channels):
            shortcut = conv(in_channels, ConvSpec(channels, 1, stride))
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(channels))

    def forward(self, features: Tensor) -> Tensor:
        branch = features
        for number in range(1, self._depth + 1):
            branch = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(branch))
            if number < self._depth:
                branch = branch.relu_()
        return (branch + self.downsample(features)).relu_()


class BaseResNet(nn.Module):
    """ResNet: a stem, stages of residual blocks, global average pooling and a linear head.

    Each stage after the first halves the resolution.
    """

    def __init__(
        self,
        stem: ConvSpec,
        depths: Sequence[int],
        branch: Branch,
        num_classes: int,
        block: Callable[[int, Sequence[ConvSpec]], nn.Module] = ResidualBlock,
    ) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv(3, stem), nn.BatchNorm2d(stem.channels)
        self.maxpool = nn.MaxPool2d(3, 2, 1) if stem.stride > 1 else nn.Identity()
        self._num_stages, channels = len(depths), stem.channels
        for stage, depth in enumerate(depths):
            blocks = nn.Sequential()
            for number in range(depth):
                stride = 2 if stage > 0 and number == 0 else 1
                layers = branch(stage, stride)
                blocks.append(block(channels, layers))
                channels = layers[-1].channels
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(channels, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        stem = self.maxpool(self.bn1(self.conv1(images)).relu_())
        return self.fc(self.forward_stages(stem).mean((2, 3)))

    def forward_stages(self, features: Tensor) -> Tensor:
        for stage in range(self._num_stages):
            features = getattr(self, f"layer{stage + 1}")(features)
        return features
