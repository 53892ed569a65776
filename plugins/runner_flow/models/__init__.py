"""The built-in optical flow models: the FlowNet2 family, RAFT and TinyFlow."""

from runner_flow.models.fastpath import enable_fast_paths
from runner_flow.models.flownet2 import (
    FlowNet2,
    FlowNet2C,
    FlowNet2CS,
    FlowNet2CSS,
    FlowNet2S,
    FlowNet2SD,
)
from runner_flow.models.raft import RAFT, RAFTSmall
from runner_flow.models.recognition import recognise_model
from runner_flow.models.tinyflow import TinyFlow

enable_fast_paths()

MODELS = (
    FlowNet2,
    FlowNet2C,
    FlowNet2S,
    FlowNet2SD,
    FlowNet2CS,
    FlowNet2CSS,
    RAFT,
    RAFTSmall,
    TinyFlow,
)

__all__ = [
    "MODELS",
    "RAFT",
    "FlowNet2",
    "FlowNet2C",
    "FlowNet2CS",
    "FlowNet2CSS",
    "FlowNet2S",
    "FlowNet2SD",
    "RAFTSmall",
    "TinyFlow",
    "recognise_model",
]
