"""ResNets for images of about 32×32. Their stem does not downsample."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar

from torch import Tensor, nn

from runner import Rule, between
from runner_classify.datasets.cifar import CIFAR_DEFAULTS
from runner_classify.models.blocks import (
    BaseResNet,
    ConvSpec,
    basic_branch,
    bottleneck_branch,
    conv,
)


def _depth_rule(remainder: int) -> Rule:
    description = f"6n + {remainder}, such as {18 + remainder}, up to 1202"
    return Rule(description, lambda depth: 6 < depth <= 1202 and depth % 6 == remainder)


class _CifarModel(BaseResNet):
    task_defaults: ClassVar[Mapping[str, Any]] = CIFAR_DEFAULTS


class CifarResNet(_CifarModel):
    """The CIFAR ResNet of He et al. (CVPR 2016), with 1×1 shortcuts where it downsamples.

    Args:
        depth: The number of layers.
        width: The channels of the first of three stages.
    """

    def __init__(
        self,
        depth: Annotated[int, _depth_rule(2)] = 20,
        width: Annotated[int, between(1, 1024)] = 16,
        num_classes: int = 10,
    ) -> None:
        super().__init__(ConvSpec(width, 3), [depth // 6] * 3, basic_branch(width), num_classes)


class ResNeXt29(_CifarModel):
    """ResNeXt-29: three stages of three grouped bottleneck blocks (Xie et al., CVPR 2017).

    Args:
        cardinality: The number of groups.
        width: The channels of a group in the first stage.
    """

    def __init__(
        self,
        cardinality: Annotated[int, between(1, 64)] = 8,
        width: Annotated[int, between(1, 128)] = 64,
        num_classes: int = 10,
    ) -> None:
        branch = bottleneck_branch(cardinality * width, 256, groups=cardinality)
        super().__init__(ConvSpec(64, 3), [3] * 3, branch, num_classes)


class WideResNet(_CifarModel):
    """Wide ResNet: a few wide pre-activation blocks (Zagoruyko and Komodakis, BMVC 2016).

    Args:
        depth: The number of layers.
        width: The widening factor, relative to CifarResNet.
        dropout: The dropout rate inside each block.
    """

    def __init__(
        self,
        depth: Annotated[int, _depth_rule(4)] = 28,
        width: Annotated[int, between(1, 32)] = 10,
        dropout: Annotated[float, between(0, 1)] = 0.0,
        num_classes: int = 10,
    ) -> None:
        block = partial(_PreActBlock, dropout=dropout)
        super().__init__(
            ConvSpec(16, 3), [depth // 6] * 3, basic_branch(16 * width), num_classes, block
        )
        # With pre-activation blocks, this norm runs after the last stage instead of the stem.
        self.bn1 = nn.BatchNorm2d(self.fc.in_features)

    def forward(self, images: Tensor) -> Tensor:
        features = self.forward_stages(self.conv1(images))
        return self.fc(self.bn1(features).relu_().mean((2, 3)))


class _PreActBlock(nn.Module):
    def __init__(self, in_channels: int, layers: Sequence[ConvSpec], dropout: float) -> None:
        super().__init__()
        first, second = layers
        self.bn1, self.conv1 = nn.BatchNorm2d(in_channels), conv(in_channels, first)
        self.bn2, self.conv2 = nn.BatchNorm2d(first.channels), conv(first.channels, second)
        self.dropout = nn.Dropout(dropout)
        changes_shape = (first.stride, second.channels) != (1, in_channels)
        self.downsample = (
            conv(in_channels, ConvSpec(second.channels, 1, first.stride)) if changes_shape else None
        )

    def forward(self, features: Tensor) -> Tensor:
        activated = self.bn1(features).relu_()
        branch = self.conv2(self.dropout(self.bn2(self.conv1(activated)).relu_()))
        return branch + (self.downsample(activated) if self.downsample else features)
