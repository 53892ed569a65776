"""`runner export` to ONNX and safetensors."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.torch_version import TorchVersion

import runner
from footage import texture
from runner_flow import FlowEstimator, estimate_flow, models
from runner_flow.models import RAFT
from support import QUICK, exports_onnx, settle_batch_norms


class Mixer(nn.Module):
    def __init__(self, defect: str = ""):
        super().__init__()
        self.defect, self.layer = defect, nn.Linear(3, 2)

    def forward(self, values, offset=0):
        result = self.layer(values) + offset
        if self.defect == "differs":
            return result + (values[:, :1] == 0.5) * torch.compiler.is_exporting()
        if self.defect == "branches":
            return result if result.sum() > 0 else -result
        if self.defect == "fixed":
            return result.view(len(values), 2)
        return {"mixed": result, "doubled": 2 * result}


class Rows:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return {"values": torch.full((3,), index / 2), "offset": torch.ones(2)}


@pytest.fixture
def mixer(register):
    register("model", Mixer)
    register("dataset", Rows)
    return "export a.onnx --task generic --model Mixer"


def run_onnx(**inputs):
    return onnxruntime.InferenceSession("a.onnx").run(None, inputs)


@exports_onnx
@pytest.mark.parametrize(
    "flags",
    [
        {"model": "TinyFlow", "model_design": "basic", "model_levels": 1},
        pytest.param(
            {"model": "TinyFlow", "pretrained": True, "model_levels": 3}, marks=pytest.mark.heavy
        ),
        pytest.param({"weights": "raft.pth", "model_iterations": 1}, marks=pytest.mark.heavy),
    ],
)
def test_an_onnx_flow_model_includes_its_padding_and_matches_pytorch(cli, flags):
    torch.manual_seed(0)
    torch.save(RAFT().state_dict(), "raft.pth")
    screen = cli("export a.onnx --size 37 70", *(f"--{flag} {v}" for flag, v in flags.items()))
    assert "input: batch×3×2×37×70" in screen.out
    frames = [texture((37, 70), seed) for seed in (0, 1)]
    (flow,) = run_onnx(input=torch.stack(frames, 2).repeat(3, 1, 1, 1, 1).numpy())
    assert np.abs(flow[2] - estimate_flow(*frames, **flags)).max() < 1e-2 < flow.std()
    assert sys.prefix.encode() not in Path("a.onnx").read_bytes()


@exports_onnx
@pytest.mark.heavy
@pytest.mark.parametrize(("model", "count"), [("NeuFlow2", 2), ("SEARAFT", 2), ("MEMFOF", 3)])
def test_raft_s_successors_export_with_all_the_frames_that_they_take(cli, model, count):
    torch.manual_seed(0)
    *earlier, first, second = frames = [texture((37, 70), seed) for seed in range(count)]
    module = settle_batch_norms(
        getattr(models, model)(), torch.stack([texture((128, 128))] * count, 2)
    )
    if model == "SEARAFT":  # Untrained, it gives flows of 500 px, which amplify any rounding.
        module.fnet.final_conv.weight.data *= 0.1
    torch.save(module.state_dict(), "model.pth")
    screen = cli("export a.onnx --size 37 70 --weights model.pth --model_iterations 2")
    assert f"input: batch×3×{count}×37×70" in screen.out
    (flow,) = run_onnx(input=torch.stack(frames, 2).numpy())
    expected = FlowEstimator(weights="model.pth", model_iterations=2)(first, second, None, earlier)
    assert np.abs(flow[0] - expected).max() < 1e-2 < flow.std()


@exports_onnx
def test_onnx_exports_several_inputs_and_outputs_from_a_dataset(cli, mixer):
    assert "needs an example input" in cli.refusal(mixer)
    cli(mixer, "--inference_dataset Rows")
    mixed, doubled = run_onnx(input1=np.zeros((5, 3), "f4"), input2=np.full((5, 2), 9, "f4"))
    assert mixed.shape == (5, 2) and (mixed > 8).all() and (doubled == 2 * mixed).all()


@exports_onnx
def test_a_model_with_a_fixed_batch_size_is_exported_for_one_sample(cli, mixer):
    assert "one sample at a time" in cli(mixer, "--size 3 --model_defect fixed").out
    assert run_onnx(input=np.zeros((1, 3), "f4"))[0].shape == (1, 2)


@exports_onnx
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--inference_dataset Rows --model_defect differs", "differs from PyTorch by 1,"),
        ("--size 3 --model_defect branches", "cannot be traced"),
        ("--size 4", "fails on a batch of (2, 4)"),
        ("--size 3 --fp16", "--fp16: it is a flag of runs"),
    ],
)
def test_a_failure_leaves_no_file(cli, mixer, flags, cause):
    assert cause in cli.refusal(mixer, flags)
    assert not list(Path().iterdir())


@exports_onnx
def test_a_missing_library_is_named(cli, mixer, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in cli.refusal(mixer, "--size 3")


def test_a_torch_that_is_too_old_is_named(cli, mixer, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.6.0"))
    assert "ONNX export needs torch 2.7, and this is 2.6.0" in cli.refusal(mixer, "--size 3")


def test_a_safetensors_export_can_rebuild_its_model(cli):
    cli(QUICK, "--rgb_max 100")
    cli("export a.safetensors --weights work")
    model, original = runner.load_model("a.safetensors"), runner.load_model("work")
    assert (model.levels, model.rgb_max) == (2, 100)
    stored = safetensors.torch.load_file("a.safetensors")
    assert all(torch.equal(stored[name], w) for name, w in original.state_dict().items())
    assert torch.equal(model.match_sharpness, original.match_sharpness)
    assert "SyntheticFlow" in cli("inspect a.safetensors").out
    assert "add --overwrite" in cli.refusal("export a.safetensors --weights work")
    assert "itself" in cli.refusal("export a.safetensors --weights a.safetensors --overwrite")
    Path("b.safetensors").write_bytes(Path("a.safetensors").read_bytes()[:-9])
    assert "truncated or damaged" in cli.refusal("inspect b.safetensors")


def test_safetensors_handles_shared_tensors_and_files_without_metadata(cli):
    cli("export a.safetensors --model RAFT")
    safetensors.torch.save_file(safetensors.torch.load_file("a.safetensors"), "bare.safetensors")
    assert type(runner.load_model("bare.safetensors")) is RAFT
