"""The FlowNet2 family (Ilg et al., "FlowNet 2.0", CVPR 2017): single and stacked FlowNets."""

import math
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner import Rule
from runner_flow.models.flownet import (
    EncoderDecoder,
    FlowNetC,
    FlowNetFusion,
    FlowNetS,
    FlowNetSD,
    RefinementFlowNetS,
)
from runner_flow.ops import length, warp
from runner_flow.predictions import FLOWNET_UNIT, Predictions

PositiveFloat = Annotated[float, Rule("above 0", lambda value: 0 < value < math.inf)]


class _FlowNet2Base(nn.Module):
    """The settings and input normalisation of all six FlowNet2 models.

    Args:
        batchNorm: Put a BatchNorm after each convolution.
        div_flow: The networks predict the flow in pixels divided by this number.
        rgb_max: The maximum pixel value. Frames are divided by it.
    """

    size_multiple = 64

    def __init__(
        self,
        batchNorm: bool = False,
        div_flow: PositiveFloat = FLOWNET_UNIT,
        rgb_max: float = 255.0,
    ) -> None:
        super().__init__()
        self.div_flow = div_flow
        self.rgb_max = rgb_max
        self._build_networks(batchNorm)

    def _build_networks(self, batch_norm: bool) -> None:
        raise NotImplementedError

    def _normalise(self, frames: Tensor) -> Tensor:
        """Subtract the pair's mean colour, scale, and stack both frames as B×6×H×W."""
        centred = frames - frames.mean(dim=(2, 3, 4), keepdim=True)
        return (centred / self.rgb_max).transpose(1, 2).flatten(1, 2)


class _SingleNetwork(_FlowNet2Base, EncoderDecoder):
    """Base class of the FlowNet2 models that are one network and not a stack.

    The network is a base class and not a submodule, because checkpoint keys have no prefix.
    """

    def _build_networks(self, batch_norm: bool) -> None:
        self.build(batch_norm)

    def forward(self, frames: Tensor) -> Tensor | Predictions:
        flows = self.predict_flows(self._normalise(frames))
        if self.training:
            return Predictions(flows, self.div_flow)
        return _upsample(flows, self.div_flow)


class FlowNet2S(_SingleNetwork, FlowNetS):
    """FlowNetS: one encoder-decoder on the two stacked frames (39 M parameters)."""


class FlowNet2C(_SingleNetwork, FlowNetC):
    """FlowNetC: one encoder-decoder with a correlation layer (39 M parameters)."""


class FlowNet2SD(_SingleNetwork, FlowNetSD):
    """FlowNetSD: one encoder-decoder for small displacements (45 M parameters)."""


class FlowNet2CS(_FlowNet2Base):
    """FlowNet2C, refined by one FlowNetS (78 M parameters)."""

    def _build_networks(self, batch_norm: bool) -> None:
        self.flownetc = FlowNetC().build(batch_norm)
        self.flownets_1 = RefinementFlowNetS().build(batch_norm)

    def forward(self, frames: Tensor) -> Tensor:
        return self._estimate(self._normalise(frames))

    def _estimate(self, pair: Tensor) -> Tensor:
        flow = _upsample(self.flownetc.predict_flows(pair), self.div_flow)
        return _upsample(self._refine(self.flownets_1, pair, flow), self.div_flow)

    def _refine(self, network: RefinementFlowNetS, pair: Tensor, flow: Tensor) -> list[Tensor]:
        warped, error = _warp_and_error(pair, flow)
        return network.predict_flows(torch.cat([pair, warped, flow / self.div_flow, error], dim=1))


class FlowNet2CSS(FlowNet2CS):
    """FlowNet2C, refined by two FlowNetS in a row (117 M parameters)."""

    def _build_networks(self, batch_norm: bool) -> None:
        super()._build_networks(batch_norm)
        self.flownets_2 = RefinementFlowNetS().build(batch_norm)

    def _estimate(self, pair: Tensor) -> Tensor:
        flows = self._refine(self.flownets_2, pair, super()._estimate(pair))
        # "nearest" looks like a mistake, but the published weights were trained with it.
        return _upsample(flows, self.div_flow, "nearest")


class FlowNet2(FlowNet2CSS):
    """FlowNet2CSS and FlowNet2SD, fused at full resolution (163 M parameters)."""

    def _build_networks(self, batch_norm: bool) -> None:
        super()._build_networks(batch_norm)
        self.flownets_d = FlowNetSD().build(batch_norm)
        self.flownetfusion = FlowNetFusion().build(batch_norm)

    def _estimate(self, pair: Tensor) -> Tensor:
        large = super()._estimate(pair)
        # This flow is divided by div_flow, not multiplied: the published weights expect that.
        small = _upsample(self.flownets_d.predict_flows(pair), 1 / self.div_flow, "nearest")
        errors = [_warp_and_error(pair, flow)[1] for flow in (small, large)]
        inputs = [pair[:, :3], small, large, length(small), length(large), *errors]
        return self.flownetfusion.predict_flows(torch.cat(inputs, dim=1))[0]


def _upsample(flows: list[Tensor], factor: float, mode: str = "bilinear") -> Tensor:
    """Multiply a network's finest flow by `factor`, and upsample it from 1/4 to full size."""
    return F.interpolate(flows[0] * factor, scale_factor=4, mode=mode)


def _warp_and_error(pair: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
    """Warp frame 2 by `flow`, and return it with its brightness error against frame 1."""
    warped = warp(pair[:, 3:], flow)
    return warped, length(pair[:, :3] - warped)
