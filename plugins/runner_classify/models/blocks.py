"""Residual blocks, under torchvision's names for their layers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn


class ConvSpec(NamedTuple):
    channels: int
    kernel: int
    stride: int = 1
    groups: int = 1


#: From a stage's number, counted from 0, and a block's stride to the layers of its branch.
Branch = Callable[[int, int], Sequence[ConvSpec]]


def conv(inputs: int, layer: ConvSpec) -> nn.Conv2d:
    channels, kernel, stride, groups = layer
    made = nn.Conv2d(inputs, channels, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(made.weight, mode="fan_out", nonlinearity="relu")
    return made


def basic_branch(width: int) -> Branch:
    return lambda stage, stride: [ConvSpec(width << stage, 3, stride), ConvSpec(width << stage, 3)]


def bottleneck_branch(waist: int, width: int, groups: int = 1) -> Branch:
    return lambda stage, stride: [
        ConvSpec(waist << stage, 1),
        ConvSpec(waist << stage, 3, stride, groups),
        ConvSpec(width << stage, 1),
    ]


class ResidualBlock(nn.Module):
    """Convolutions that are each followed by a BatchNorm, beside a shortcut."""

    def __init__(self, inputs: int, layers: Sequence[ConvSpec]) -> None:
        super().__init__()
        self._depth, channels = len(layers), inputs
        for number, layer in enumerate(layers, start=1):
            self.add_module(f"conv{number}", conv(channels, layer))
            self.add_module(f"bn{number}", nn.BatchNorm2d(layer.channels))
            channels = layer.channels
        self.downsample: nn.Module = nn.Identity()
        stride = max(layer.stride for layer in layers)
        if (stride, channels) != (1, inputs):
            shortcut = conv(inputs, ConvSpec(channels, 1, stride))
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(channels))

    def forward(self, features: Tensor) -> Tensor:
        branch = features
        for number in range(1, self._depth + 1):
            branch = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(branch))
            branch = branch.relu_() if number < self._depth else branch
        return (branch + self.downsample(features)).relu_()


class BaseResNet(nn.Module):
    """A stem, stages of blocks that halve the size from the second on, and a linear head."""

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
        self._stages, channels = len(depths), stem.channels
        for stage, depth in enumerate(depths):
            blocks = nn.Sequential()
            for number in range(depth):
                layers = branch(stage, 2 if stage and not number else 1)
                blocks.append(block(channels, layers))
                channels = layers[-1].channels
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(channels, num_classes)

    def forward(self, pictures: Tensor) -> Tensor:
        stem = self.maxpool(self.bn1(self.conv1(pictures)).relu_())
        return self.fc(self.forward_stages(stem).mean((2, 3)))

    def forward_stages(self, features: Tensor) -> Tensor:
        for stage in range(self._stages):
            features = getattr(self, f"layer{stage + 1}")(features)
        return features
