"""RAFT's layers, under the names that its authors' checkpoints use."""

from collections.abc import Callable
from itertools import pairwise
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner_flow.ops.cpu_fastpath import (
    convolve,
    infers_on_a_cpu,
    is_untouched,
    is_watched,
    joined,
    rectified,
    through,
)

Norm = Callable[[int], nn.Module]
Update = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def conv(inputs: int, outputs: int, kernel: int | tuple[int, int], stride: int = 1) -> nn.Conv2d:
    height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
    return nn.Conv2d(inputs, outputs, kernel, stride, (height // 2, width // 2))


class Block(nn.Module):
    """A residual block. Unlike a ResNet's, its branch ends in a ReLU before the sum."""

    def __init__(self, inputs: int, outputs: int, stride: int, norm: Norm, narrow: bool) -> None:
        super().__init__()
        layers = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        if narrow:
            waist = outputs // 4
            layers = [(inputs, waist, 1, 1), (waist, waist, 3, stride), (waist, outputs, 1, 1)]
        self._depth = len(layers)
        for number, layer in enumerate(layers, start=1):
            self.add_module(f"conv{number}", conv(*layer))
            self.add_module(f"norm{number}", norm(layer[1]))
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            shortcut_norm = norm(outputs)
            self.add_module(f"norm{self._depth + 1}", shortcut_norm)  # checkpoints hold it twice
            self.downsample = nn.Sequential(conv(inputs, outputs, 1, stride), shortcut_norm)

    def forward(self, features: Tensor) -> Tensor:
        branch = features
        for number in range(1, self._depth + 1):
            layers = (getattr(self, f"{kind}{number}") for kind in ("conv", "norm"))
            branch = rectified(branch, *layers)
        shortcut = through(features, self.downsample)
        if infers_on_a_cpu(branch):
            return branch.add_(shortcut).relu_()
        return (shortcut + branch).relu()


class Encoder(nn.Module):
    """Features at an eighth of the size."""

    def __init__(self, outputs: int, norm: Norm, small: bool) -> None:
        super().__init__()
        widths = (32, 32, 64, 96) if small else (64, 64, 96, 128)
        self.conv1, self.norm1 = conv(3, widths[0], 7, stride=2), norm(widths[0])
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(
                Block(wide, wider, stride, norm, small), Block(wider, wider, 1, norm, small)
            )
            for (wide, wider), stride in zip(pairwise(widths), (1, 2, 2), strict=True)
        )
        self.conv2 = conv(widths[-1], outputs, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        features = rectified(images, self.conv1, self.norm1)
        return self.conv2(self.layer3(self.layer2(self.layer1(features))))


class MotionEncoder(nn.Module):
    """Joins what the look-up found with the flow so far."""

    def __init__(self, looked_up: int, small: bool) -> None:
        super().__init__()
        match_width, flow_width, outputs = (96, 32, 80) if small else (192, 64, 126)
        self.convc1 = conv(looked_up, 96 if small else 256, 1)
        self.convc2 = None if small else conv(256, match_width, 3)
        self.convf1 = conv(2, 2 * flow_width, 7)
        self.convf2 = conv(2 * flow_width, flow_width, 3)
        self.conv = conv(match_width + flow_width, outputs, 3)

    def forward(self, matches: Tensor, flow: Tensor) -> Tensor:
        matches = rectified(matches, self.convc1)
        if self.convc2:
            matches = rectified(matches, self.convc2)
        motion = rectified(rectified(flow, self.convf1), self.convf2)
        return joined(rectified(joined(matches, motion), self.conv), flow)


class Gru(nn.Module):
    """One pass with 3×3 gates, or one along the rows and then one along the columns."""

    def __init__(self, hidden: int, inputs: int, small: bool) -> None:
        super().__init__()
        self._passes = {"": (3, 3)} if small else {"1": (1, 5), "2": (5, 1)}
        for name, kernel in self._passes.items():
            for gate in "zrq":
                self.add_module(f"conv{gate}{name}", conv(hidden + inputs, hidden, kernel))

    def gates(self) -> list[list[nn.Conv2d]]:
        """Each pass's update, reset and proposal."""
        return [[getattr(self, f"conv{gate}{name}") for gate in "zrq"] for name in self._passes]

    def forward(self, state: Tensor, inputs: Tensor) -> Tensor:
        for update, reset, propose in self.gates():
            both = torch.cat([state, inputs], 1)
            proposal = propose(torch.cat([reset(both).sigmoid() * state, inputs], 1)).tanh()
            state = state + update(both).sigmoid() * (proposal - state)
        return state


class GruInContext:
    """A `Gru` whose first inputs never change, so that their share of each gate is known."""

    def __init__(self, gru: Gru, context: Tensor) -> None:
        self._passes = [
            (_Gate([update, reset], context), _Gate([propose], context))
            for update, reset, propose in gru.gates()
        ]

    def __call__(self, state: Tensor, motion: Tensor) -> Tensor:
        for update_and_reset, propose in self._passes:
            update, reset = update_and_reset(state, motion).sigmoid_().chunk(2, 1)
            state = state + update * (propose(reset * state, motion).tanh_() - state)
        return state


class _Gate:
    """Convolutions of the state, the context and the motion, as one."""

    def __init__(self, layers: list[nn.Conv2d], context: Tensor) -> None:
        weight, hidden = torch.cat([layer.weight for layer in layers]), layers[0].out_channels
        bias = torch.cat([layer.bias for layer in layers if layer.bias is not None])
        of_state, of_context, of_motion = weight.tensor_split(
            [hidden, hidden + context.shape[1]], 1
        )
        self._weight = torch.cat([of_state, of_motion], 1)
        self._known = convolve(context, of_context, bias)

    def __call__(self, state: Tensor, motion: Tensor) -> Tensor:
        return convolve(joined(state, motion), self._weight, None).add_(self._known)


class FlowHead(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = conv(hidden, width, 3), conv(width, 2, 3)

    def forward(self, state: Tensor) -> Tensor:
        return through(rectified(state, self.conv1), self.conv2)


class UpdateBlock(nn.Module):
    """One iteration: a new hidden state, and a correction of the flow."""

    def __init__(self, hidden: int, context: int, looked_up: int, small: bool) -> None:
        super().__init__()
        self.encoder = MotionEncoder(looked_up, small)
        self.gru = Gru(hidden, context + self.encoder.conv.out_channels + 2, small)
        self.flow_head = FlowHead(hidden, 128 if small else 256)
        self.mask = (
            None if small else nn.Sequential(conv(hidden, 256, 3), nn.ReLU(), conv(256, 9 * 64, 1))
        )

    def forward(
        self, state: Tensor, context: Tensor, matches: Tensor, flow: Tensor
    ) -> tuple[Tensor, Tensor]:
        motion = self.encoder(matches.to(state.dtype), flow.to(state.dtype))
        state = self.gru(state, torch.cat([context, motion], 1))
        return state, self.flow_head(state)

    def upsample(self, flow: Tensor, state: Tensor) -> Tensor:
        """To pixels at full size: bilinearly, or each as a learnt mix of nine cells."""
        if self.mask is None:
            return 8 * F.interpolate(flow, scale_factor=8, mode="bilinear", align_corners=True)
        batch, _, height, width = flow.shape
        shares = (self.mask(state).to(flow.dtype) / 4).reshape(batch, 1, 9, 64, height, width)
        around = F.unfold(8 * flow, 3, padding=1).view(batch, 2, 9, 1, height, width)
        return F.pixel_shuffle((shares.softmax(2) * around).sum(2).flatten(1, 2), 8)


def in_context(block: nn.Module, context: Tensor) -> Update:
    """An update block as a function of the state, the matches and the flow."""
    is_ours = type(block) is UpdateBlock and type(block.gru) is Gru and is_untouched(block)
    if not is_ours or is_watched(context):
        return lambda state, matches, flow: block(state, context, matches, flow)
    ours = cast(UpdateBlock, block)
    gru = GruInContext(ours.gru, context)

    def update(state: Tensor, matches: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
        state = gru(state, ours.encoder(matches.to(state.dtype), flow.to(state.dtype)))
        return state, ours.flow_head(state)

    return update
