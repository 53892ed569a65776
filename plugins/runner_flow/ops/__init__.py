"""The operators that flow networks share, in plain PyTorch."""

from runner_flow.ops.correlation import correlate
from runner_flow.ops.layers import ChannelNorm, Correlation, Resample2d
from runner_flow.ops.pyramid import CorrelationPyramid
from runner_flow.ops.warping import length, warp

__all__ = [
    "ChannelNorm",
    "Correlation",
    "CorrelationPyramid",
    "Resample2d",
    "correlate",
    "length",
    "warp",
]
