"""The FlowNet2 family (Ilg et al., "FlowNet 2.0", CVPR 2017)."""

import math
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner import Rule
from runner_flow.models.flownet_parts import (
    CorrelationNet,
    EncoderDecoder,
    FusionNet,
    RefiningNet,
    SimpleNet,
    SmallDisplacementNet,
)
from runner_flow.ops import length, warp
from runner_flow.predictions import FLOWNET_UNIT, Predictions

Unit = Annotated[float, Rule("above 0", lambda value: 0 < value < math.inf)]


class _FlowNet(nn.Module):
    """What the six models share.

    Args:
        batchNorm: Put a BatchNorm after each convolution.
        div_flow: The nets predict flow in pixels divided by this.
        rgb_max: What colours are divided by.
    """

    size_multiple = 64

    def __init__(
        self, batchNorm: bool = False, div_flow: Unit = FLOWNET_UNIT, rgb_max: float = 255.0
    ) -> None:
        super().__init__()
        self.div_flow = div_flow
        self.rgb_max = rgb_max
        self._build(batchNorm)

    def _build(self, batch_norm: bool) -> None:
        raise NotImplementedError

    def _normalised(self, frames: Tensor) -> Tensor:
        """B×6×H×W: frame 1, then frame 2, less the pair's mean colour."""
        centred = frames - frames.mean(dim=(2, 3, 4), keepdim=True)
        return (centred / self.rgb_max).transpose(1, 2).flatten(1, 2)


def _full_size(flows: list[Tensor], factor: float, mode: str = "bilinear") -> Tensor:
    return F.interpolate(flows[0] * factor, scale_factor=4, mode=mode)


class _SingleNet(_FlowNet, EncoderDecoder):
    """It is its net rather than holds one, since checkpoints have the layers at the top level."""

    def _build(self, batch_norm: bool) -> None:
        self.lay_out(batch_norm)

    def forward(self, frames: Tensor) -> Tensor | Predictions:
        flows = self.flows(self._normalised(frames))
        if self.training:
            return Predictions(flows, self.div_flow)
        return _full_size(flows, self.div_flow)


class FlowNet2S(_SingleNet, SimpleNet):
    """One plain encoder and decoder on both frames (39 M parameters)."""


class FlowNet2C(_SingleNet, CorrelationNet):
    """One net that correlates the two frames' features (39 M parameters)."""


class FlowNet2SD(_SingleNet, SmallDisplacementNet):
    """One net for small displacements (45 M parameters)."""


class FlowNet2CS(_FlowNet):
    """FlowNet2C, refined by an S net (78 M parameters)."""

    def _build(self, batch_norm: bool) -> None:
        self.flownetc = CorrelationNet().lay_out(batch_norm)
        self.flownets_1 = RefiningNet().lay_out(batch_norm)

    def forward(self, frames: Tensor) -> Tensor:
        return self._estimate(self._normalised(frames))

    def _estimate(self, pair: Tensor) -> Tensor:
        flow = _full_size(self.flownetc.flows(pair), self.div_flow)
        return _full_size(self._refine(self.flownets_1, pair, flow), self.div_flow)

    def _refine(self, net: RefiningNet, pair: Tensor, flow: Tensor) -> list[Tensor]:
        warped, error = _warp_and_error(pair, flow)
        return net.flows(torch.cat([pair, warped, flow / self.div_flow, error], dim=1))


class FlowNet2CSS(FlowNet2CS):
    """FlowNet2C, refined by two S nets (117 M parameters)."""

    def _build(self, batch_norm: bool) -> None:
        super()._build(batch_norm)
        self.flownets_2 = RefiningNet().lay_out(batch_norm)

    def _estimate(self, pair: Tensor) -> Tensor:
        flows = self._refine(self.flownets_2, pair, super()._estimate(pair))
        # "nearest" looks like a slip, but the published weights were trained with it.
        return _full_size(flows, self.div_flow, "nearest")


class FlowNet2(FlowNet2CSS):
    """FlowNet2CSS and FlowNet2SD, fused at full resolution (163 M parameters)."""

    def _build(self, batch_norm: bool) -> None:
        super()._build(batch_norm)
        self.flownets_d = SmallDisplacementNet().lay_out(batch_norm)
        self.flownetfusion = FusionNet().lay_out(batch_norm)

    def _estimate(self, pair: Tensor) -> Tensor:
        large = super()._estimate(pair)
        # Divided where the others are multiplied: again as the published weights were trained.
        small = _full_size(self.flownets_d.flows(pair), 1 / self.div_flow, "nearest")
        errors = [_warp_and_error(pair, flow)[1] for flow in (small, large)]
        evidence = [pair[:, :3], small, large, length(small), length(large), *errors]
        return self.flownetfusion.flows(torch.cat(evidence, dim=1))[0]


def _warp_and_error(pair: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
    warped = warp(pair[:, 3:], flow)
    return warped, length(pair[:, :3] - warped)
