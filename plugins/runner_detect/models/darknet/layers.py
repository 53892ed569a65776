"""Darknet's layer types as PyTorch modules. Each is called with its source layers' outputs."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "leaky": lambda: nn.LeakyReLU(0.1, inplace=True),
    "relu": lambda: nn.ReLU(inplace=True),
    "mish": nn.Mish,
    "swish": nn.SiLU,
    "logistic": nn.Sigmoid,
}


class Convolution(nn.Module):
    """Darknet's [convolutional] layer: convolution, BatchNorm (if there is no bias), activation."""

    def __init__(self, conv: nn.Conv2d, activation: str) -> None:
        super().__init__()
        self.conv = conv
        self.norm = nn.BatchNorm2d(conv.out_channels) if conv.bias is None else nn.Identity()
        self.activation = ACTIVATIONS[activation]()

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.norm(self.conv(features)))


class MaxPool(nn.Module):
    """Darknet's [maxpool] layer. Uneven padding puts the extra pixel at the right and bottom."""

    def __init__(self, size: int, stride: int) -> None:
        super().__init__()
        self.size, self.stride = size, stride

    def forward(self, features: Tensor) -> Tensor:
        padding = ((self.size - 1) // 2, self.size // 2) * 2
        return F.max_pool2d(F.pad(features, padding, value=-math.inf), self.size, self.stride)


class Route(nn.Module):
    """Darknet's [route] layer: concatenates its inputs along the channels.

    Each input is split into `groups` channel groups, and only the one at index `group` is used.
    """

    def __init__(self, groups: int, group: int) -> None:
        super().__init__()
        self.groups, self.group = groups, group

    def forward(self, *features: Tensor) -> Tensor:
        parts = [each.chunk(self.groups, 1)[self.group] for each in features]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


class Shortcut(nn.Module):
    """Darknet's [shortcut] layer: a residual sum of its inputs, followed by an activation."""

    def __init__(self, activation: str) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation]()

    def forward(self, first: Tensor, *others: Tensor) -> Tensor:
        return self.activation(sum(others, first))
