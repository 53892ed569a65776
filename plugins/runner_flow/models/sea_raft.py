"""SEA-RAFT: Simple, Efficient, Accurate RAFT (Wang, Lipson and Deng, ECCV 2024).

Layers have the names that the authors' published files use.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from runner import Pretrained, between
from runner_flow.mixture import expected_error
from runner_flow.models.frame_cache import FrameCacheMixin
from runner_flow.models.hub_weights import SEA_RAFT_M_WEIGHTS, SEA_RAFT_S_WEIGHTS
from runner_flow.models.layers import ConvNeXtBlock, MotionEncoder, head, same_conv
from runner_flow.models.resnet import RESNET18, RESNET34, RAFTBlock, ResNet
from runner_flow.ops import CorrelationPyramid, OnDemandPyramid
from runner_flow.ops.concat import Concat
from runner_flow.ops.pyramid import pyramid_bytes
from runner_flow.ops.upsampling import convex_upsample
from runner_flow.predictions import Predictions

_STRIDE, _LEVELS, _RADIUS = 8, 4, 4
#: The channels of the hidden state, of the context and of the motion features.
_DIM = 128


class SEARAFT(FrameCacheMixin, nn.Module):
    """SEA-RAFT: a faster RAFT that also predicts each pixel's error (8.9 M or 19.7 M parameters).

    Args:
        size: S has ResNet-18 encoders, and M has ResNet-34. L is M with 12 iterations.
        iterations: The number of updates of the first flow. By default 4, or 12 for size L.
        rgb_max: The maximum pixel value. Frames are divided by it.
    """

    size_multiple = _STRIDE
    smallest_size = _STRIDE * 2 ** (_LEVELS - 1)
    resize_with_antialias = False
    pretrained: ClassVar[Mapping[str, Pretrained]] = SEA_RAFT_M_WEIGHTS
    loss_defaults: ClassVar[Mapping[str, Any]] = {"loss": "LaplaceMixtureLoss"}

    def __init__(
        self,
        size: Literal["S", "M", "L"] = "M",
        iterations: Annotated[int, between(1, 1000)] | None = None,
        rgb_max: float = 255.0,
    ) -> None:
        super().__init__()
        self.iterations = iterations or (12 if size == "L" else 4)
        self.rgb_max = rgb_max
        depths = RESNET18 if size == "S" else RESNET34
        self.cnet = ResNet(6, RAFTBlock, depths, 2 * _DIM)
        self.fnet = ResNet(3, RAFTBlock, depths, 2 * _DIM)
        self.init_conv = same_conv(2 * _DIM, 2 * _DIM, 3)
        self.flow_head = head(_DIM, 6, kernel=3)  # a flow update, and the mixture's four channels
        self.upsample_weight = head(_DIM, 9 * _STRIDE**2, kernel=1)
        self.update_block = UpdateBlock()

    def forward(self, frames: Tensor, on_demand: bool = False) -> dict[str, Any]:
        """Return the `flow`, its error's `mixture` of Laplace, and the `expected_error` in pixels.

        In training, it returns every prediction's `flow` and `mixture`, the last one first.

        Args:
            frames: B×3×2×H×W pairs of frames.
            on_demand: Compute correlations as they are looked up. Same result, less memory.
        """
        first, second = (2 * (frames / self.rgb_max) - 1).unbind(2)
        hidden, context = self.init_conv(self.cnet(torch.cat([first, second], 1))).chunk(2, 1)
        pyramid_class = OnDemandPyramid if on_demand else CorrelationPyramid
        pyramid = pyramid_class(
            self.encode_frame(self.fnet, first), self.encode_frame(self.fnet, second), _LEVELS
        )

        # The flow is always fp32, because half precision would round small updates away.
        flow, mixture = self.flow_head(hidden).float().split([2, 4], 1)
        predictions = []
        for _ in range(self.iterations):
            if self.training:
                predictions.append(self._upsample(flow, mixture, hidden))
            flow = flow.detach()
            hidden = self.update_block(hidden, context, pyramid.look_up(flow, _RADIUS), flow)
            delta_flow, mixture = self.flow_head(hidden).float().split([2, 4], 1)
            flow = flow + delta_flow
        del pyramid  # Upsampling needs much memory too.
        predictions.append(self._upsample(flow, mixture, hidden))

        flows, mixtures = zip(*reversed(predictions), strict=True)
        if self.training:
            return {"flow": Predictions(flows), "mixture": mixtures}
        error = expected_error(mixtures[0])
        return {"flow": flows[0], "mixture": mixtures[0], "expected_error": error}

    def _upsample(self, flow: Tensor, mixture: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return upsample_prediction(flow, mixture, self.upsample_weight(hidden), _STRIDE)

    def all_pairs_bytes(self, height: int, width: int) -> int:
        """Return the bytes of one pair's correlation pyramid, which `on_demand` avoids storing."""
        return pyramid_bytes(height // _STRIDE, width // _STRIDE, _LEVELS)

    @staticmethod
    def pretrained_for(flags: Mapping[str, Any]) -> Mapping[str, Pretrained]:
        """Return the published weights of the chosen size. Size L has those of M."""
        return SEA_RAFT_S_WEIGHTS if flags.get("size") == "S" else SEA_RAFT_M_WEIGHTS

    def translate_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Merge the two names under which the authors' checkpoints may hold a shortcut's norm."""
        return {key.replace("downsample.1.", "bn3."): tensor for key, tensor in weights.items()}


def upsample_prediction(
    flow: Tensor, mixture: Tensor, mask: Tensor, stride: int
) -> tuple[Tensor, Tensor]:
    """Upsample a flow in cells and its mixture to full size. The flow is then in pixels."""
    both = convex_upsample(torch.cat([stride * flow, mixture], 1), mask / 4, stride)
    return both[:, :2].contiguous(), both[:, 2:].contiguous()


class UpdateBlock(nn.Module):
    """One iteration: two ConvNeXt blocks compute a new hidden state, in place of RAFT's GRU."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = MotionEncoder(_LEVELS * (2 * _RADIUS + 1) ** 2, _DIM)
        self.refine = nn.ModuleList(ConvNeXtBlock(3 * _DIM, _DIM) for _ in range(2))
        self.concat = Concat()

    def forward(self, hidden: Tensor, context: Tensor, correlation: Tensor, flow: Tensor) -> Tensor:
        motion = self.encoder(correlation.to(hidden.dtype), flow.to(hidden.dtype))
        for block in self.refine:
            hidden = block(self.concat(hidden, context, motion))
        return hidden
