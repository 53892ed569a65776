"""RAFT: Recurrent All-Pairs Field Transforms (Teed and Deng, ECCV 2020).

Layers have the names that the authors' checkpoints use. `fastpath.py` speeds these classes up from
outside. It reimplements `UpdateBlock.forward` and `ConvGRU.forward`, so change both files together.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner import Pretrained, between
from runner_flow.models.frame_cache import FrameCacheMixin
from runner_flow.models.layers import MotionEncoder, head, init_encoder, same_conv
from runner_flow.models.raft_weights import RAFT_SMALL_WEIGHTS, RAFT_WEIGHTS, convert_state_dict
from runner_flow.ops import CorrelationPyramid, OnDemandPyramid
from runner_flow.ops.pyramid import pyramid_bytes
from runner_flow.ops.upsampling import convex_upsample
from runner_flow.predictions import Predictions

NormLayer = Callable[[int], nn.Module]

_PYRAMID_LEVELS = 4
#: Features, correlations and the flow that is iterated on are at 1/8 of the frame size.
_STRIDE = 8


class RAFT(FrameCacheMixin, nn.Module):
    """RAFT: an all-pairs correlation volume with iterative GRU updates (5.3 M parameters).

    Args:
        iterations: The number of GRU updates. The paper trains with 12, and evaluates with 32 on
            Sintel and 24 on KITTI. The same weights work with any number.
        rgb_max: The maximum pixel value. Frames are divided by it.
    """

    size_multiple = _STRIDE
    smallest_size = _STRIDE * 2 ** (_PYRAMID_LEVELS - 1)
    pretrained: ClassVar[Mapping[str, Pretrained]] = RAFT_WEIGHTS
    _small = False

    def __init__(
        self, iterations: Annotated[int, between(1, 1000)] = 12, rgb_max: float = 255.0
    ) -> None:
        super().__init__()
        self.iterations = iterations
        self.rgb_max = rgb_max
        context_norm: NormLayer
        if self._small:
            feature_dim, hidden_dim, context_dim, radius = 128, 96, 64, 3
            context_norm = nn.Identity
        else:
            feature_dim, hidden_dim, context_dim, radius = 256, 128, 128, 4
            context_norm = nn.BatchNorm2d
        self.hidden = hidden_dim
        self.radius = radius
        correlation_dim = _PYRAMID_LEVELS * (2 * radius + 1) ** 2
        self.fnet = Encoder(feature_dim, nn.InstanceNorm2d, self._small)
        self.cnet = Encoder(hidden_dim + context_dim, context_norm, self._small)
        self.update_block = UpdateBlock(hidden_dim, context_dim, correlation_dim, self._small)

    def forward(
        self, frames: Tensor, start: Tensor | None = None, on_demand: bool = False
    ) -> Tensor | Predictions:
        """Return the flow, or in training every iteration's flow with the last one first.

        Args:
            frames: B×3×2×H×W pairs of frames.
            start: An initial B×2×H×W flow, for a warm start.
            on_demand: Compute correlations as they are looked up. Same result, less memory.
        """
        first, second = (2 * (frames / self.rgb_max) - 1).unbind(2)
        pyramid_class = OnDemandPyramid if on_demand else CorrelationPyramid
        pyramid = pyramid_class(
            self.encode_frame(self.fnet, first),
            self.encode_frame(self.fnet, second),
            _PYRAMID_LEVELS,
        )
        hidden, context = self.cnet(first).tensor_split([self.hidden], dim=1)
        hidden, context = hidden.tanh(), context.relu()

        # The flow is always fp32, because half precision would round small updates away.
        flow = hidden.new_zeros(hidden.shape[0], 2, *hidden.shape[2:], dtype=torch.float32)
        if start is not None:
            flow = F.avg_pool2d(start.float(), _STRIDE) / _STRIDE
        flows = []
        for iteration in range(1, self.iterations + 1):
            flow = flow.detach()
            hidden, delta_flow = self.update_block(
                hidden, context, pyramid.look_up(flow, self.radius), flow
            )
            flow = flow + delta_flow
            if self.training or iteration == self.iterations:
                flows.append(self.update_block.upsample(flow, hidden))
        return Predictions(flows[::-1]) if self.training else flows[-1]

    def all_pairs_bytes(self, height: int, width: int) -> int:
        """Return the bytes of one pair's correlation pyramid, which `on_demand` avoids storing."""
        return pyramid_bytes(height // _STRIDE, width // _STRIDE, _PYRAMID_LEVELS)

    def translate_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rename the keys of a torchvision state dict to this model's."""
        return convert_state_dict(weights)


class RAFTSmall(RAFT):
    """A narrower RAFT with bilinear upsampling (1.0 M parameters)."""

    pretrained: ClassVar[Mapping[str, Pretrained]] = RAFT_SMALL_WEIGHTS
    _small = True


class Encoder(nn.Module):
    """The feature or context encoder: six residual blocks, down to 1/8 of the image size."""

    def __init__(self, out_channels: int, norm: NormLayer, small: bool) -> None:
        super().__init__()
        block = BottleneckBlock if small else ResidualBlock
        stem, dim1, dim2, dim3 = (32, 32, 64, 96) if small else (64, 64, 96, 128)
        self.conv1 = same_conv(3, stem, 7, stride=2)
        self.norm1 = norm(stem)
        self.layer1 = nn.Sequential(block(stem, dim1, norm), block(dim1, dim1, norm))
        self.layer2 = nn.Sequential(block(dim1, dim2, norm, stride=2), block(dim2, dim2, norm))
        self.layer3 = nn.Sequential(block(dim2, dim3, norm, stride=2), block(dim3, dim3, norm))
        self.conv2 = same_conv(dim3, out_channels, 1)
        self.relu = nn.ReLU()
        init_encoder(self)

    def forward(self, images: Tensor) -> Tensor:
        x = self.relu(self.norm1(self.conv1(images)))
        return self.conv2(self.layer3(self.layer2(self.layer1(x))))


class ResidualBlock(nn.Module):
    """Two 3×3 convolutions and a shortcut. Unlike in a ResNet, a ReLU comes before the sum too."""

    def __init__(self, in_channels: int, channels: int, norm: NormLayer, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = same_conv(in_channels, channels, 3, stride)
        self.norm1 = norm(channels)
        self.conv2 = same_conv(channels, channels, 3)
        self.norm2 = norm(channels)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            self.norm3 = norm(channels)  # checkpoints hold it under both names
            self.downsample = nn.Sequential(same_conv(in_channels, channels, 1, stride), self.norm3)
        self.relu = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        y = self.relu(self.norm1(self.conv1(x)))
        y = self.relu(self.norm2(self.conv2(y)))
        return self.relu(y + self.downsample(x))


class BottleneckBlock(nn.Module):
    """RAFTSmall's residual block: a 3×3 convolution on a quarter of the channels."""

    def __init__(self, in_channels: int, channels: int, norm: NormLayer, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = same_conv(in_channels, channels // 4, 1)
        self.norm1 = norm(channels // 4)
        self.conv2 = same_conv(channels // 4, channels // 4, 3, stride)
        self.norm2 = norm(channels // 4)
        self.conv3 = same_conv(channels // 4, channels, 1)
        self.norm3 = norm(channels)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            self.norm4 = norm(channels)  # checkpoints hold it under both names
            self.downsample = nn.Sequential(same_conv(in_channels, channels, 1, stride), self.norm4)
        self.relu = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        y = self.relu(self.norm1(self.conv1(x)))
        y = self.relu(self.norm2(self.conv2(y)))
        y = self.relu(self.norm3(self.conv3(y)))
        return self.relu(y + self.downsample(x))


class UpdateBlock(nn.Module):
    """RAFT's update operator: one GRU iteration gives a new hidden state and a flow update."""

    def __init__(
        self, hidden_dim: int, context_dim: int, correlation_dim: int, small: bool
    ) -> None:
        super().__init__()
        self.encoder = MotionEncoder(correlation_dim, 82 if small else 128, small=small)
        self.gru = ConvGRU(hidden_dim, context_dim + self.encoder.out_channels, separable=not small)
        self.flow_head = FlowHead(hidden_dim, 128 if small else 256)
        self.mask = None if small else head(hidden_dim, 9 * _STRIDE**2, kernel=1)

    def forward(
        self, hidden: Tensor, context: Tensor, correlation: Tensor, flow: Tensor
    ) -> tuple[Tensor, Tensor]:
        motion = self.encoder(correlation.to(hidden.dtype), flow.to(hidden.dtype))
        hidden = self.gru(hidden, torch.cat([context, motion], 1))
        return hidden, self.flow_head(hidden)

    def upsample(self, flow: Tensor, hidden: Tensor) -> Tensor:
        """Upsample the flow to full size, in pixels.

        Each pixel is a learned convex combination of its 3×3 coarse neighbours. RAFTSmall has no
        mask head, and interpolates bilinearly.
        """
        if self.mask is None:
            upsampled = F.interpolate(
                flow, scale_factor=_STRIDE, mode="bilinear", align_corners=True
            )
            return _STRIDE * upsampled
        return convex_upsample(_STRIDE * flow, self.mask(hidden).to(flow.dtype) / 4, _STRIDE)


class ConvGRU(nn.Module):
    """A GRU with 3×3 convolutions as gates, or if `separable` a 1×5 GRU followed by a 5×1 one."""

    def __init__(self, hidden_dim: int, input_dim: int, separable: bool) -> None:
        super().__init__()
        self._kernels = {"1": (1, 5), "2": (5, 1)} if separable else {"": (3, 3)}
        for suffix, kernel in self._kernels.items():
            for gate in ("convz", "convr", "convq"):
                self.add_module(
                    gate + suffix, same_conv(hidden_dim + input_dim, hidden_dim, kernel)
                )

    def gates(self) -> list[list[nn.Conv2d]]:
        """Return each GRU's update (z), reset (r) and candidate (q) convolutions."""
        return [
            [getattr(self, gate + suffix) for gate in ("convz", "convr", "convq")]
            for suffix in self._kernels
        ]

    def forward(self, hidden: Tensor, x: Tensor) -> Tensor:
        for convz, convr, convq in self.gates():
            hx = torch.cat([hidden, x], 1)
            candidate = convq(torch.cat([convr(hx).sigmoid() * hidden, x], 1)).tanh()
            hidden = hidden + convz(hx).sigmoid() * (candidate - hidden)
        return hidden


class FlowHead(nn.Module):
    """Predicts the flow update from the hidden state."""

    def __init__(self, hidden_dim: int, channels: int) -> None:
        super().__init__()
        self.conv1 = same_conv(hidden_dim, channels, 3)
        self.conv2 = same_conv(channels, 2, 3)
        self.relu = nn.ReLU()

    def forward(self, hidden: Tensor) -> Tensor:
        return self.conv2(self.relu(self.conv1(hidden)))
