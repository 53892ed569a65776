"""The ResNet encoders of SEA-RAFT and MEMFOF."""

from torch import Tensor, nn

from runner_flow.models.layers import init_encoder, same_conv

#: The number of blocks in each of the three stages.
RESNET18, RESNET34 = (2, 2, 2), (3, 4, 6)


class BasicBlock(nn.Module):
    """A ResNet's block: two 3×3 convolutions and a shortcut."""

    has_bias = False

    def __init__(self, in_channels: int, channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = same_conv(in_channels, channels, 3, stride, self.has_bias)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = same_conv(channels, channels, 3, bias=self.has_bias)
        self.bn2 = nn.BatchNorm2d(channels)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(same_conv(in_channels, channels, 1, stride, self.has_bias))
            self.downsample.append(nn.BatchNorm2d(channels))
        self.relu = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return self.relu(y + self.downsample(x))


class RAFTBlock(BasicBlock):
    """RAFT's residual block under SEA-RAFT's names. It has biases, and a ReLU before the sum."""

    has_bias = True

    def __init__(self, in_channels: int, channels: int, stride: int = 1) -> None:
        super().__init__(in_channels, channels, stride)
        self.bn3 = self.downsample.pop(1) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))))
        return self.relu(y + self.bn3(self.downsample(x)))


class ResNet(nn.Module):
    """The first three stages of a ResNet, without max pooling: 256 channels at 1/8 of the size.

    With `out_channels`, a 1×1 convolution follows.
    """

    def __init__(
        self,
        in_channels: int,
        block: type[BasicBlock],
        depths: tuple[int, int, int],
        out_channels: int | None = None,
    ) -> None:
        super().__init__()
        self.conv1 = same_conv(in_channels, 64, 7, stride=2, bias=block.has_bias)
        self.bn1 = nn.BatchNorm2d(64)
        self.relu = nn.ReLU()
        self.layer1 = _stage(block, 64, 64, depths[0], stride=1)
        self.layer2 = _stage(block, 64, 128, depths[1], stride=2)
        self.layer3 = _stage(block, 128, 256, depths[2], stride=2)
        self.final_conv = same_conv(256, out_channels, 1) if out_channels else nn.Identity()
        init_encoder(self)

    def forward(self, images: Tensor) -> Tensor:
        x = self.relu(self.bn1(self.conv1(images)))
        return self.final_conv(self.layer3(self.layer2(self.layer1(x))))


def _stage(
    block: type[BasicBlock], in_channels: int, channels: int, depth: int, stride: int
) -> nn.Sequential:
    rest = (block(channels, channels) for _ in range(depth - 1))
    return nn.Sequential(block(in_channels, channels, stride), *rest)
