"""Networks for pictures of about 32×32, which start at full size."""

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


def _depth_rule(rest: int) -> Rule:
    return Rule(
        f"6n + {rest}, such as {18 + rest}, up to 1202", lambda n: 6 < n <= 1202 and n % 6 == rest
    )


class _CifarModel(BaseResNet):
    task_defaults: ClassVar[Mapping[str, Any]] = CIFAR_DEFAULTS


class CifarResNet(_CifarModel):
    """The narrow ResNet of He et al. (CVPR 2016), with 1×1 shortcuts where the size halves.

    Args:
        depth: How many layers.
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
    """Three stages of three grouped bottlenecks (Xie et al., CVPR 2017).

    Args:
        cardinality: How many groups.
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
    """Few and wide blocks, each normalised first (Zagoruyko and Komodakis, BMVC 2016).

    Args:
        depth: How many layers.
        width: How many times as many channels as CifarResNet.
        dropout: The share that is dropped inside each block.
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
        self.bn1 = nn.BatchNorm2d(self.fc.in_features)  # at the end, not after the stem

    def forward(self, pictures: Tensor) -> Tensor:
        return self.fc(self.bn1(self.forward_stages(self.conv1(pictures))).relu_().mean((2, 3)))


class _PreActBlock(nn.Module):
    def __init__(self, inputs: int, layers: Sequence[ConvSpec], dropout: float) -> None:
        super().__init__()
        first, second = layers
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), conv(inputs, first)
        self.bn2, self.conv2 = nn.BatchNorm2d(first.channels), conv(first.channels, second)
        self.dropout = nn.Dropout(dropout)
        changes = (first.stride, second.channels) != (1, inputs)
        self.downsample = (
            conv(inputs, ConvSpec(second.channels, 1, first.stride)) if changes else None
        )

    def forward(self, features: Tensor) -> Tensor:
        active = self.bn1(features).relu_()
        branch = self.conv2(self.dropout(self.bn2(self.conv1(active)).relu_()))
        return branch + (self.downsample(active) if self.downsample else features)
