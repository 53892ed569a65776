"""A small detector in the manner of YOLO Nano (Wong et al., 2019). The layout is our own."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner import UserError, between
from runner_detect.heads import init_head_biases

Size = Annotated[float, between(0.01, 1e5)]
#: YOLOv3's, for COCO at 416 pixels.
_ANCHORS = (
    *((116, 90), (156, 198), (373, 326)),
    *((30, 61), (62, 45), (59, 119)),
    *((10, 13), (16, 30), (33, 23)),
)
#: Each stage halves the size. Its width, and how many residual blocks follow.
_STAGES = ((32, 1), (72, 2), (152, 4), (328, 6), (544, 2))
_NECK = (304, 200, 120)


def _conv(
    inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1, linear: bool = False
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
        *([] if linear else [nn.ReLU6(inplace=True)]),
    )


def _expand_project(inputs: int, wide: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        _conv(inputs, wide), _conv(wide, wide, 3, stride, wide), _conv(wide, outputs, linear=True)
    )


class _Residual(nn.Module):
    """A 1×1 projection, a 1×1 expansion, a depthwise 3×3 and a 1×1 projection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        narrow = max(width // 3, 4)
        self.project = _conv(width, narrow)
        self.body = _expand_project(narrow, width, width)
        # Faint at first, so that a deep stack trains like a shallow one.
        nn.init.constant_(self.body.get_parameter("2.1.weight"), 0.1)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.body(self.project(features))


class _ChannelAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        narrow = max(width // 8, 4)
        self.gates = nn.Sequential(
            nn.Conv2d(width, narrow, 1), nn.ReLU6(), nn.Conv2d(narrow, width, 1), nn.Sigmoid()
        )

    def forward(self, features: Tensor) -> Tensor:
        return features * self.gates(features.mean((2, 3), keepdim=True))


class YoloNano(nn.Module):
    """Depthwise residual blocks, channel attention and three heads: about 4 M parameters.

    Args:
        width: A factor on every layer's channels.
        anchors: Pairs of width,height in pixels: as many for each head, the largest first.
    """

    def __init__(
        self,
        num_classes: int = 80,
        width: Annotated[float, between(0.1, 8)] = 1.0,
        anchors: tuple[tuple[Size, Size], ...] = _ANCHORS,
    ) -> None:
        super().__init__()
        if not anchors or len(anchors) % 3:
            raise UserError("give as many for each of the three heads", parameter="anchors")
        each = len(anchors) // 3
        self.anchors = [anchors[start : start + each] for start in range(0, len(anchors), each)]

        def scaled(channels: int) -> int:
            return max(round(channels * width / 8), 1) * 8

        widths, self.stages = [scaled(channels) for channels, _ in _STAGES], nn.ModuleList()
        for inputs, outputs, (_, blocks) in zip([3, *widths], widths, _STAGES, strict=False):
            halve = (
                _conv(3, outputs, 3, 2)
                if inputs == 3
                else _expand_project(inputs, outputs, outputs, 2)
            )
            stage = [halve, *(_Residual(outputs) for _ in range(blocks))]
            attends = len(self.stages) >= 2
            self.stages.append(nn.Sequential(*stage, *[_ChannelAttention(outputs)] * attends))
        self.necks, self.heads, coarser = nn.ModuleList(), nn.ModuleList(), 0
        for lateral, neck in zip(widths[::-1], map(scaled, _NECK), strict=False):
            self.necks.append(nn.Sequential(_conv(lateral + coarser, neck), _Residual(neck)))
            last = nn.Conv2d(neck, each * (5 + num_classes), 1)
            init_head_biases(last, each)
            self.heads.append(nn.Sequential(_expand_project(neck, neck, neck), last))
            coarser = neck

    def forward(self, pictures: Tensor) -> list[Tensor]:
        # A training step on a CPU is faster in this layout.
        pyramid = [pictures.contiguous(memory_format=torch.channels_last)]
        for stage in self.stages:
            pyramid.append(stage(pyramid[-1]))
        maps, coarser = [], None
        for lateral, neck, head in zip(pyramid[::-1], self.necks, self.heads, strict=False):
            if coarser is not None:
                lateral = torch.cat([lateral, F.interpolate(coarser, scale_factor=2)], 1)
            coarser = neck(lateral)
            maps.append(head(coarser))
        return maps
