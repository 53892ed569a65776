"""Flow on a GPU is what it is on a CPU."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from footage import texture
from runner_flow import FlowEstimator
from runner_flow.formats import read_flow
from runner_flow.models import MEMFOF, RAFT, SEARAFT, FlowNet2C, NeuFlow2

pytestmark = pytest.mark.gpu


def panning_frames(count):
    scene = texture((260, 400), 0)[0].permute(1, 2, 0).byte().numpy()
    return [scene[2 * n : 2 * n + 230, 5 * n : 5 * n + 340] for n in range(count)]


def mean_distance(first, second):
    return np.linalg.norm(first - second, axis=0).mean()


@pytest.mark.parametrize("precision", ["", "--amp bf16", "--amp fp16", "--fp16"])
def test_runner_flow_gives_the_cpus_flow(cli, precision):
    Path("frames").mkdir()
    for number, frame in enumerate(panning_frames(4)):
        Image.fromarray(frame).save(f"frames/{number}.png")
    cli("flow frames --output cpu --devices cpu")
    cli("flow frames --output gpu --devices 0 --occlusion --confidence", precision)
    files = [sorted(Path(folder, "flow").glob("*.flo")) for folder in ("cpu", "gpu")]
    assert len(files[0]) == 3 and Path("gpu/flow.mp4").exists()
    for on_cpu, on_gpu in zip(*files, strict=True):
        assert mean_distance(read_flow(on_gpu), np.reshape([-5, -2], (2, 1, 1))) < 0.3
        assert mean_distance(read_flow(on_cpu), read_flow(on_gpu)) < 0.03


@pytest.mark.parametrize("model", [FlowNet2C, RAFT, NeuFlow2, SEARAFT, MEMFOF])
def test_a_model_gives_the_cpus_flow(model, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    torch.save(model().state_dict(), "weights.pth")
    on_cpu, on_gpu = (
        FlowEstimator(weights="weights.pth", devices=device)(*panning_frames(2))
        for device in ("cpu", 0)
    )
    assert mean_distance(on_cpu, on_gpu) < 0.01 * mean_distance(on_cpu, 0)
