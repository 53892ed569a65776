"""`--model ptlflow`, against a stand-in for the library. benchmarks/ runs the real one."""

import hashlib
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import nn

import runner
from footage import motions, scene_image, write_frames
from runner_flow import estimate_flow
from support import logged, make_kitti

MODEL = "--model ptlflow --model_name tinyflow"
KITTI = "--training_dataset Kitti2015 --validation_dataset Kitti2015 --crop_size 20 30 -b 1 -nw 0"


class StandIn(nn.Module):
    """Follows ptlflow's conventions, and reads the motion from the colours of `scene_image`."""

    pretrained_checkpoints: ClassVar = {}

    def __init__(self, iters: int = 1):
        super().__init__()
        self.iters, self.offset = iters, nn.Parameter(torch.zeros(2, 1, 1))
        self.train_size = self.train_avg_length = self.extra_params = None

    def forward(self, inputs):
        _, green, red = (255 * (inputs["images"][:, 0] - inputs["images"][:, 1])).unbind(1)
        flow = self.iters * torch.stack([red, green], 1).round() + self.offset
        if self.extra_params:
            flow = flow + self.extra_params["mean"][0]
        outputs = {"flows": flow[:, None]}
        if self.training:  # as its SEA-RAFT does, which needs the truth inside forward
            outputs["errors"] = (outputs["flows"] - inputs["flows"]).abs()
        return outputs

    def loss_fn(self, outputs, inputs):
        assert inputs["valids"].shape == outputs["errors"][:, :, :1].shape
        return {"loss": (outputs["errors"] * inputs["valids"]).sum() / inputs["valids"].sum()}


class Variant(StandIn):
    def __init__(self, widths=(8, 16), **kwargs):
        super().__init__(**kwargs)
        widths[0] = 4  # as its FlowSeek does


@pytest.fixture(autouse=True)
def library(monkeypatch):
    models = {"tinyflow": Variant}
    module = SimpleNamespace(get_model_names=models.keys, get_model_reference=models.get)
    monkeypatch.setitem(sys.modules, "ptlflow", module)


def save_checkpoint(path, **hyper_parameters):
    weights = {"offset": torch.full((2, 1, 1), 0.5)}
    torch.save({"state_dict": weights, "hyper_parameters": hyper_parameters}, path)


def test_frames_arrive_as_bgr_from_0_to_1_with_the_model_s_own_flags(cli):
    save_checkpoint("theirs.ckpt")
    frames = write_frames([(0, 0), (3, -4)])
    cli("flow", frames, MODEL, "--model_iters 2 --weights theirs.ckpt --output out")
    assert motions() == {"0.flo": (6.5, -7.5)}


def test_it_trains_on_its_own_loss_at_the_valid_pixels(cli):
    make_kitti()
    cli(MODEL, KITTI, "--model_iters 0 --optimizer SGD --optimizer_lr 1 --total_steps 2")
    assert [row["loss"] for row in logged(phase="training")] == [3 + 4, 2 + 3]
    assert logged(phase="validation")[-1]["EPE"] == pytest.approx(5**0.5)
    cli(MODEL, KITTI, "--evaluate --weights work --save scored")


def test_a_model_without_a_loss_needs_one_of_ours(cli, monkeypatch):
    make_kitti()
    monkeypatch.setattr(StandIn, "loss_fn", None)
    assert "--loss is required" in cli.refusal(MODEL, KITTI, "--total_steps 1")


def test_a_checkpoint_s_settings_are_restored_and_survive_an_export(cli):
    save_checkpoint("theirs.ckpt", extra_params={"mean": [2.0]}, iters=9)
    cli("export ours.safetensors --weights theirs.ckpt", MODEL)
    flow = estimate_flow(scene_image(), scene_image(1, 0), weights="ours.safetensors")
    assert np.unique(flow).tolist() == [2.5, 3.5]


def test_pretrained_weights_are_ptlflow_s_with_its_checksum(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    save_checkpoint("theirs.ckpt", train_size=[8, 16])
    checksum = hashlib.sha256(Path("theirs.ckpt").read_bytes()).hexdigest()[:8]
    file = Path("theirs.ckpt").rename(f"tinyflow-things-{checksum}.ckpt")
    urls = {"chairs": "file:///absent-0123abcd.ckpt", "things": file.absolute().as_uri()}
    monkeypatch.setattr(StandIn, "pretrained_checkpoints", urls)
    inner = runner.load_predictor(model="ptlflow", model_name="tinyflow").model.model
    assert inner.train_size == [8, 16] and (inner.offset == 0.5).all()


def test_mistakes_get_one_line(cli, monkeypatch):
    flow = f"flow {write_frames([(0, 0), (1, 0)])} --model ptlflow"
    assert "did you mean tinyflow?" in cli.refusal(flow, "--model_name tiny_flow")
    assert "did you mean iters?" in cli.refusal(flow, "--model_name tinyflow --model_iter 3")
    assert "--model_name" in cli.refusal(flow)
    monkeypatch.setitem(sys.modules, "ptlflow", None)
    assert "pip install ptlflow" in cli.refusal(flow, "--model_name tinyflow")
