"""The built-in optical flow models: the FlowNet2 family, RAFT and its successors, and TinyFlow."""

from runner_flow.models.fastpath import enable_fast_paths
from runner_flow.models.flownet2 import (
    FlowNet2,
    FlowNet2C,
    FlowNet2CS,
    FlowNet2CSS,
    FlowNet2S,
    FlowNet2SD,
)
from runner_flow.models.from_ptlflow import PTLFlow
from runner_flow.models.memfof import MEMFOF
from runner_flow.models.neuflow2 import NeuFlow2
from runner_flow.models.raft import RAFT, RAFTSmall
from runner_flow.models.recognition import recognise_model
from runner_flow.models.sea_raft import SEARAFT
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
    NeuFlow2,
    SEARAFT,
    MEMFOF,
)

__all__ = [
    "MEMFOF",
    "MODELS",
    "RAFT",
    "SEARAFT",
    "FlowNet2",
    "FlowNet2C",
    "FlowNet2CS",
    "FlowNet2CSS",
    "FlowNet2S",
    "FlowNet2SD",
    "NeuFlow2",
    "PTLFlow",
    "RAFTSmall",
    "TinyFlow",
    "recognise_model",
]
