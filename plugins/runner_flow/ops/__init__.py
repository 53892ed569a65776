"""Operators for flow networks in plain PyTorch: correlation, warping and splatting."""

from runner_flow.ops.correlation import correlate
from runner_flow.ops.layers import ChannelNorm, Correlation, Resample2d
from runner_flow.ops.pyramid import CorrelationPyramid, OnDemandPyramid
from runner_flow.ops.warping import lands_inside, length, splat, warp

__all__ = [
    "ChannelNorm",
    "Correlation",
    "CorrelationPyramid",
    "OnDemandPyramid",
    "Resample2d",
    "correlate",
    "lands_inside",
    "length",
    "splat",
    "warp",
]
