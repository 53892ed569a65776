"""The operators that flow networks share, in plain PyTorch."""

from runner_flow.ops.correlation import correlate
from runner_flow.ops.warping import length, warp

__all__ = ["correlate", "length", "warp"]
