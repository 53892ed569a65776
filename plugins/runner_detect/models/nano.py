"""A small detector in the style of YOLO Nano (Wong et al., 2019), with our own architecture."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner import UserError, between
from runner_detect.heads import init_head_biases

Size = Annotated[float, between(0.01, 1e5)]
#: YOLOv3's anchors, for COCO at 416 pixels.
_ANCHORS = (
    *((116, 90), (156, 198), (373, 326)),
    *((30, 61), (62, 45), (59, 119)),
    *((10, 13), (16, 30), (33, 23)),
)
#: The channels and the number of residual blocks of each stage. Each halves the resolution.
_STAGES = ((32, 1), (72, 2), (152, 4), (328, 6), (544, 2))
_NECK = (304, 200, 120)


def _conv(
    in_channels: int,
    out_channels: int,
    size: int = 1,
    stride: int = 1,
    groups: int = 1,
    linear: bool = False,
) -> nn.Sequential:
    """Build a convolution with BatchNorm, and a ReLU6 unless it is `linear`."""
    layers = nn.Sequential(
        nn.Conv2d(in_channels, out_channels, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(out_channels),
    )
    if not linear:
        layers.append(nn.ReLU6(inplace=True))
    return layers


def _expand_project(
    in_channels: int, hidden: int, out_channels: int, stride: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        _conv(in_channels, hidden),
        _conv(hidden, hidden, 3, stride, hidden),
        _conv(hidden, out_channels, linear=True),
    )


class _Residual(nn.Module):
    """A residual block: a 1×1 projection, a 1×1 expansion, a depthwise 3×3 and a 1×1 projection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        narrow = max(width // 3, 4)
        self.project = _conv(width, narrow)
        self.body = _expand_project(narrow, width, width)
        # The branch starts small, so that a deep stack trains like a shallow one.
        nn.init.constant_(self.body.get_parameter("2.1.weight"), 0.1)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.body(self.project(features))


class _ChannelAttention(nn.Module):
    """A squeeze-and-excitation block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        narrow = max(width // 8, 4)
        self.gates = nn.Sequential(
            nn.Conv2d(width, narrow, 1), nn.ReLU6(), nn.Conv2d(narrow, width, 1), nn.Sigmoid()
        )

    def forward(self, features: Tensor) -> Tensor:
        return features * self.gates(features.mean((2, 3), keepdim=True))


class YoloNano(nn.Module):
    """A small YOLO: depthwise residual blocks, channel attention, three heads (4 M parameters).

    Args:
        width: The width multiplier for every layer's channels.
        anchors: Pairs of width,height in pixels, largest first. Each head gets a third of them.
    """

    def __init__(
        self,
        num_classes: int = 80,
        width: Annotated[float, between(0.1, 8)] = 1.0,
        anchors: tuple[tuple[Size, Size], ...] = _ANCHORS,
    ) -> None:
        super().__init__()
        if not anchors or len(anchors) % 3:
            raise UserError("give equally many for each of the 3 heads", parameter="anchors")
        per_head = len(anchors) // 3
        self.anchors = [
            anchors[start : start + per_head] for start in range(0, len(anchors), per_head)
        ]

        def scaled(channels: int) -> int:
            return max(round(channels * width / 8), 1) * 8

        widths = [scaled(channels) for channels, _ in _STAGES]
        self.stages = nn.ModuleList()
        for index, (channels, (_, num_blocks)) in enumerate(zip(widths, _STAGES, strict=True)):
            if index == 0:
                downsample = _conv(3, channels, 3, 2)
            else:
                downsample = _expand_project(widths[index - 1], channels, channels, 2)
            stage = nn.Sequential(downsample, *(_Residual(channels) for _ in range(num_blocks)))
            # Unused attention blocks are built too, so that a seed keeps its initial weights.
            attention = _ChannelAttention(channels)
            if index >= 2:
                stage.append(attention)
            self.stages.append(stage)
        self.necks, self.heads, coarser = nn.ModuleList(), nn.ModuleList(), 0
        for lateral, neck in zip(widths[::-1], map(scaled, _NECK), strict=False):
            self.necks.append(nn.Sequential(_conv(lateral + coarser, neck), _Residual(neck)))
            last = nn.Conv2d(neck, per_head * (5 + num_classes), 1)
            init_head_biases(last, per_head)
            self.heads.append(nn.Sequential(_expand_project(neck, neck, neck), last))
            coarser = neck

    def forward(self, images: Tensor) -> list[Tensor]:
        # A training step on a CPU is faster with channels last.
        pyramid = [images.contiguous(memory_format=torch.channels_last)]
        for stage in self.stages:
            pyramid.append(stage(pyramid[-1]))
        maps, coarser = [], None
        for lateral, neck, head in zip(pyramid[::-1], self.necks, self.heads, strict=False):
            if coarser is not None:
                lateral = torch.cat([lateral, F.interpolate(coarser, scale_factor=2)], 1)
            coarser = neck(lateral)
            maps.append(head(coarser))
        return maps
