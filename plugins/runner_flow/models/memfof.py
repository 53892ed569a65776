"""MEMFOF: Memory-Efficient Multi-Frame Optical Flow (Bargatin et al., ICCV 2025).

It is SEA-RAFT made four times as wide, at 1/16 of the frame size and on three frames. Layers have
the names that the authors' published files use.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor, nn

from runner import Pretrained, between
from runner_flow.mixture import expected_error
from runner_flow.models.frame_cache import FrameCacheMixin
from runner_flow.models.hub_weights import MEMFOF_WEIGHTS
from runner_flow.models.layers import ConvNeXtBlock, MotionEncoder, head, same_conv
from runner_flow.models.resnet import RESNET34, BasicBlock, ResNet
from runner_flow.models.sea_raft import upsample_prediction
from runner_flow.ops import CorrelationPyramid, OnDemandPyramid
from runner_flow.ops.attention import attention, to_maps, to_tokens
from runner_flow.ops.concat import Concat
from runner_flow.ops.pyramid import pyramid_bytes
from runner_flow.predictions import Predictions

#: Applies the attention weights to B×N×C values, one for each of the N cells.
Attend = Callable[[Tensor], Tensor]

_STRIDE, _LEVELS, _RADIUS = 16, 4, 4
#: The channels of the hidden state, of the context and of the motion features.
_DIM = 512
#: The outputs, in the order of the heads' channels.
_OUTPUTS = ("past_flow", "past_mixture", "flow", "mixture")


class MEMFOF(FrameCacheMixin, nn.Module):
    """MEMFOF: a SEA-RAFT for 1080p video that also sees the frame before (75.8 M parameters).

    Args:
        iterations: The number of updates of the first flow.
        rgb_max: The maximum pixel value. Frames are divided by it.
    """

    earlier_frames = 1
    size_multiple = _STRIDE
    smallest_size = _STRIDE * 2 ** (_LEVELS - 1)
    resize_with_antialias = False
    pretrained: ClassVar[Mapping[str, Pretrained]] = MEMFOF_WEIGHTS
    loss_defaults: ClassVar[Mapping[str, Any]] = {
        "loss": "LaplaceMixtureLoss",
        "loss_max_flow": 512,
    }

    def __init__(
        self, iterations: Annotated[int, between(1, 1000)] = 8, rgb_max: float = 255.0
    ) -> None:
        super().__init__()
        self.iterations = iterations
        self.rgb_max = rgb_max
        self.cnet = Encoder(9)
        self.fnet = Encoder(3)
        self.init_conv = same_conv(2 * _DIM, 2 * _DIM, 3)
        self.flow_head = head(_DIM, 2 * 6, kernel=3)  # SEA-RAFT's heads, for two directions
        self.upsample_weight = head(_DIM, 2 * 9 * _STRIDE**2, kernel=1)
        self.att = Attention()
        self.update_block = UpdateBlock()

    def forward(self, frames: Tensor, on_demand: bool = False) -> dict[str, Any]:
        """Return the middle frame's `flow` to the next frame, and its `past_flow` to the previous.

        As in SEA-RAFT, `mixture` and `past_mixture` describe their errors, and `expected_error` is
        that of `flow`. In training, it returns every prediction of these, the last one first.

        Args:
            frames: B×3×3×H×W: the previous, the current and the next frame.
            on_demand: Store neither correlations nor attention weights. Same result, less memory.
        """
        images = (2 * (frames / self.rgb_max) - 1).unbind(2)
        hidden, context = self.init_conv(self.cnet(torch.cat(images, 1))).chunk(2, 1)
        previous, current, following = (self.encode_frame(self.fnet, image) for image in images)
        pyramid_class = OnDemandPyramid if on_demand else CorrelationPyramid
        pyramids = [pyramid_class(current, other, _LEVELS) for other in (previous, following)]
        attend = self.att(context, on_demand)

        flows, mixtures = self._predict(hidden)
        predictions = []
        for _ in range(self.iterations):
            if self.training:
                predictions.append(self._upsample(flows, mixtures, hidden))
            flows = flows.detach()
            directions = zip(pyramids, flows.chunk(2, 1), strict=True)
            correlation = torch.cat([each.look_up(flow, _RADIUS) for each, flow in directions], 1)
            hidden = self.update_block(hidden, context, correlation, flows, attend)
            delta_flows, mixtures = self._predict(hidden)
            flows = flows + delta_flows
        del pyramids, attend  # Upsampling needs much memory too.
        predictions.append(self._upsample(flows, mixtures, hidden))

        if self.training:
            series = {name: [each[name] for each in reversed(predictions)] for name in _OUTPUTS}
            return series | {"flow": Predictions(series["flow"])}
        return predictions[0] | {"expected_error": expected_error(predictions[0]["mixture"])}

    def _predict(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two flows' updates and their mixtures in fp32, the past ones first."""
        past, past_mixture, flow, mixture = self.flow_head(hidden).float().split([2, 4, 2, 4], 1)
        return torch.cat([past, flow], 1), torch.cat([past_mixture, mixture], 1)

    def _upsample(self, flows: Tensor, mixtures: Tensor, hidden: Tensor) -> dict[str, Tensor]:
        parts = [each.chunk(2, 1) for each in (flows, mixtures, self.upsample_weight(hidden))]
        upsampled: list[Tensor] = []
        for flow, mixture, mask in zip(*parts, strict=True):
            upsampled += upsample_prediction(flow, mixture, mask, _STRIDE)
        return dict(zip(_OUTPUTS, upsampled, strict=True))

    def all_pairs_bytes(self, height: int, width: int) -> int:
        """Return the bytes of the two correlation pyramids and of the attention weights."""
        size = (height // _STRIDE, width // _STRIDE)
        return 2 * pyramid_bytes(*size, _LEVELS) + 2 * pyramid_bytes(*size, levels=1)

    def translate_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Remove the prefix that the keys have in the authors' training checkpoints."""
        return {key.removeprefix("model."): tensor for key, tensor in weights.items()}


class Encoder(nn.Module):
    """The feature or context encoder: a ResNet-34, then a strided convolution to 1/16 size."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.resnet = ResNet(in_channels, BasicBlock, RESNET34)
        self.final_conv = nn.Conv2d(256, 2 * _DIM, 2, stride=2)

    def forward(self, images: Tensor) -> Tensor:
        return self.final_conv(self.resnet(images))


class Attention(nn.Module):
    """GMA's attention between the cells of the context (Jiang et al., ICCV 2021)."""

    def __init__(self) -> None:
        super().__init__()
        self.to_qk = same_conv(_DIM, 2 * _DIM, 1, bias=False)

    def forward(self, context: Tensor, on_demand: bool) -> Attend:
        queries, keys = map(to_tokens, self.to_qk(context).chunk(2, 1))
        # The logarithm keeps the attention as sharp on large frames as on small ones.
        scale = math.log(queries.shape[1], 3) / math.sqrt(_DIM)
        if on_demand:
            return partial(attention, queries, keys, scale=scale)
        return partial(torch.matmul, ((scale * queries) @ keys.mT).softmax(2))


class Aggregator(nn.Module):
    """Spreads motion features to the cells that look alike, which helps where they are occluded."""

    def __init__(self) -> None:
        super().__init__()
        self.to_v = same_conv(_DIM, _DIM, 1, bias=False)
        self.gamma = nn.Parameter(torch.zeros(1))

    def forward(self, motion: Tensor, attend: Attend) -> Tensor:
        return motion + self.gamma * to_maps(attend(to_tokens(self.to_v(motion))), like=motion)


class UpdateBlock(nn.Module):
    """SEA-RAFT's iteration for two flows, with the aggregated motion as a further input."""

    def __init__(self) -> None:
        super().__init__()
        correlation_dim = 2 * _LEVELS * (2 * _RADIUS + 1) ** 2
        self.encoder = MotionEncoder(correlation_dim, _DIM, flow_channels=4)
        self.aggregator = Aggregator()
        self.refine = nn.ModuleList(ConvNeXtBlock(4 * _DIM, _DIM) for _ in range(2))
        self.concat = Concat()

    def forward(
        self, hidden: Tensor, context: Tensor, correlation: Tensor, flows: Tensor, attend: Attend
    ) -> Tensor:
        motion = self.encoder(correlation.to(hidden.dtype), flows.to(hidden.dtype))
        aggregated = self.aggregator(motion, attend)
        for block in self.refine:
            hidden = block(self.concat(hidden, context, motion, aggregated))
        return hidden
