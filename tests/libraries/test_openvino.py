"""`--model_backend openvino` gives what PyTorch does."""

import sys

import numpy as np
import torch
from torch import nn

from footage import texture
from runner_flow import FlowEstimator
from runner_flow.ops.matching import FeaturePair


class Matcher(nn.Module):
    """Uses TinyFlow's sampling, whose coordinates need fp32."""

    size_multiple = 1

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Conv2d(3, 18, 3, padding=1)

    def forward(self, frames):
        pair = FeaturePair(torch.cat(frames.unbind(2)) / 255)
        flows = self.layer(frames[:, :, 0] / 50).unflatten(1, (9, 2))
        return pair.similarities(flows)[:, :2]


def test_it_matches_pytorch_and_sends_no_statistics(cli, register):
    register("model", Matcher)
    cli("export a.onnx --model Matcher --size 14 32")
    frames = [texture((14, 32), seed) for seed in (0, 1)]
    flow = FlowEstimator(weights="a.onnx", model_backend="openvino")(*frames)
    assert np.abs(flow - FlowEstimator(model="Matcher")(*frames)).max() < 1e-3 < flow.std()
    assert "openvino" in sys.modules and "openvino_telemetry" not in sys.modules
