"""NeuFlow2, SEARAFT and MEMFOF: their files, their published weights, and what RAFT has too."""

import hashlib
import threading
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save

import runner
from footage import index, texture, write_frames
from runner import Choice, split_outputs
from runner.checks.model import _ConvolveInFloat32
from runner.model.fp16 import convert_to_half
from runner_flow import FlowEstimator
from runner_flow.earlier_frames import earlier_frames_of
from runner_flow.formats import read_flow
from runner_flow.models import MEMFOF, SEARAFT, NeuFlow2, hub_weights, recognise_model
from support import SYNTHETIC, logged

SMALL = [
    pytest.param(partial(NeuFlow2, iterations=2), id="NeuFlow2"),
    pytest.param(partial(SEARAFT, "S", iterations=2), id="SEARAFT"),
    pytest.param(partial(MEMFOF, iterations=1), id="MEMFOF"),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def flow_of(model, frames, **keywords):
    return split_outputs(model(frames, **keywords), ["flow"]).main


def clip_for(model, pairs=1):
    count = earlier_frames_of(model) + pairs + 1
    return torch.stack([texture((64, 96), seed) for seed in range(count)], 2)


@pytest.mark.parametrize(
    ("choice", "parameters", "tensors"),
    [
        (Choice("NeuFlow2"), 9_029_536, 155),
        (Choice("SEARAFT", {"size": "S"}), 8_883_460, 256),
        (Choice("SEARAFT", {"size": "M"}), 19_663_876, 452),
        (Choice("MEMFOF"), 75_763_209, 397),
    ],
)
def test_parameter_count_and_recognition(choice, parameters, tensors):
    classes = {model.__name__: model for model in (NeuFlow2, SEARAFT, MEMFOF)}
    with torch.device("meta"):
        model = classes[choice.name](**choice.parameters)
    weights = model.state_dict()
    assert (sum(map(torch.numel, model.parameters())), len(weights)) == (parameters, tensors)
    assert recognise_model(weights) == choice


def renamed(weights, old, new):
    return {key.replace(old, new, 1): tensor for key, tensor in weights.items()}


@pytest.mark.parametrize(
    ("build", "layout"),
    [
        (partial(SEARAFT, "S"), lambda w: renamed(w, "bn3.", "downsample.1.")),
        (partial(SEARAFT, "S"), lambda w: {"state_dict": w | renamed(w, "bn3.", "downsample.1.")}),
        (NeuFlow2, lambda w: {"model": w}),
        (NeuFlow2, lambda w: {"state_dict": w, "hyper_parameters": {"train_size": [1, 2]}}),
        (MEMFOF, lambda w: {"state_dict": renamed(w, "", "model.")}),
    ],
)
def test_each_layout_of_the_authors_files_loads(build, layout):
    weights = build().state_dict()
    for name, tensor in weights.items():
        if "bn3.weight" in name:  # or a norm that is skipped would go unnoticed
            tensor.normal_()
    torch.save(layout(weights), "theirs.pth")
    torch.testing.assert_close(
        runner.load_model("theirs.pth").state_dict(), weights, rtol=0, atol=0
    )


@pytest.mark.parametrize("build", SMALL)
@torch.no_grad()
def test_on_demand_half_precision_and_the_frame_cache_give_the_same_flow(build):
    model = build().eval()
    for name, parameter in model.named_parameters():
        if name.endswith("gamma"):  # It starts near zero, which would hide its branch.
            parameter.fill_(0.5)
    clip = clip_for(model, pairs=2)
    expected = flow_of(model, clip[:, :, 1:])
    size = expected.abs().mean()
    assert (flow_of(model, clip[:, :, 1:], on_demand=True) - expected).abs().max() < 1e-3 * size

    encoded = []
    encoder = model.backbone if isinstance(model, NeuFlow2) else model.fnet
    with encoder.register_forward_hook(lambda *_: encoded.append(1)), model.remembering_frames():
        flow_of(model, clip[:, :, :-1])
        assert (flow_of(model, clip[:, :, 1:]) - expected).abs().max() < 1e-3 * size
    assert len(encoded) == clip.shape[2]

    convert_to_half(model, buffers=True)
    with _ConvolveInFloat32():
        flow = flow_of(model, clip[:, :, 1:].half())
    assert flow.dtype == torch.float32 and (flow - expected).abs().mean() < 0.02 * size


@pytest.mark.parametrize(
    "model",
    [
        "NeuFlow2 --model_iterations 1 --model_training_iterations 1 1",
        "SEARAFT --model_size S --model_iterations 1",
        pytest.param("MEMFOF --model_iterations 1", marks=pytest.mark.slow),
    ],
)
def test_runner_check_passes(cli, model):
    screen = cli(f"check --model {model}")
    assert "half precision" in screen.out and "skipped" not in screen.out


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["--fp16", "--amp bf16"])
@pytest.mark.parametrize(
    ("model", "loss"),
    [
        ("NeuFlow2 --model_training_iterations 1 1", "Sequence"),
        ("SEARAFT --model_size S --model_iterations 1", "LaplaceMixture"),
    ],
)
def test_half_precision_gives_nearly_the_same_loss(cli, model, loss, precision):
    flags = f"--model {model} {SYNTHETIC} --crop_size 32 32 -b 2 -nw 0 --total_steps 1"
    flags += " --skip_validation --no_checkpoints"
    cli(flags, precision)
    cli(flags, "--save plain")
    assert logged()[0][loss] == pytest.approx(logged("plain")[0][loss], rel=0.05)


def test_each_model_has_its_own_loss_unless_another_is_named(cli):
    def config(flags):
        return cli("--print_config --model", flags).out

    assert "loss: SequenceLoss" in config("NeuFlow2") and "loss_gamma: 0.9" in config("NeuFlow2")
    assert "loss: LaplaceMixtureLoss" in config("MEMFOF") and "max_flow: 512" in config("MEMFOF")
    assert "loss_gamma: 0.5" in config("NeuFlow2 --loss_gamma 0.5")
    assert "loss_gamma: 0.8" in config("NeuFlow2 --loss RobustLoss")
    assert "loss: L1Loss" in config("RAFT")


def test_frames_are_halved_as_sea_raft_s_authors_do():
    torch.save(SEARAFT("S").state_dict(), "model.pth")
    frames = [texture((128, 192), seed) for seed in (0, 1)]
    resize = partial(torch.nn.functional.interpolate, mode="bilinear")
    flags = {"weights": "model.pth", "model_iterations": 1}
    small = FlowEstimator(**flags).with_confidence(*(resize(f, scale_factor=0.5) for f in frames))
    found = FlowEstimator(inference_scale=0.5, **flags).with_confidence(*frames)
    for ours, half_size in zip(found, small, strict=True):
        expected = 2 * resize(torch.from_numpy(half_size).view(1, -1, 64, 96), scale_factor=2)
        np.testing.assert_allclose(ours, expected.view(ours.shape), rtol=1e-4, atol=1e-3)


class Hub(BaseHTTPRequestHandler):
    """Serves one file under every name, as Hugging Face's `resolve` does."""

    def do_HEAD(self):
        self.server.paths.append(self.path)
        self.send_response(200)
        self.send_header("X-Repo-Commit", self.path.split("/")[-2])
        self.send_header("ETag", hashlib.sha256(self.server.contents).hexdigest())
        self.send_header("Content-Length", str(len(self.server.contents)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.contents)

    def log_message(self, *arguments): ...


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Point Hugging Face's own client at a local server."""
    huggingface_hub = pytest.importorskip("huggingface_hub")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        local = {
            "endpoint": f"http://127.0.0.1:{server.server_port}",
            "cache_dir": tmp_path / "hub",
        }
        download = partial(huggingface_hub.hf_hub_download, **local)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        yield server
        server.shutdown()


def test_published_weights_come_from_their_revision_with_their_scale(cli, hub, monkeypatch):
    hub.contents = save(SEARAFT("S").state_dict())
    flags = "--model SEARAFT --model_size S --pretrained_name spring --output out"
    write_frames([(0, 0), (1, 0)], size=(64, 64))
    assert "wrong checksum" in cli.refusal("flow frames", flags)
    revision = "31b9b4b711bd2d0d0d38cb99d93ba144beb2dc92"
    path = f"/MemorySlices/Tartan-C-T-TSKH-spring540x960-S/resolve/{revision}/model.safetensors"
    assert path in hub.paths

    published = hub_weights.SEA_RAFT_S_WEIGHTS
    stand_in = replace(published["spring"], sha256=hashlib.sha256(hub.contents).hexdigest())
    monkeypatch.setitem(published, "spring", stand_in)
    assert "BSD-3-Clause" in cli("flow frames", flags).out
    assert index()["settings"]["inference_scale"] == 0.5
    assert read_flow(Path("out/flow/0.flo")).shape == (2, 64, 64)


@pytest.mark.parametrize(
    ("flags", "lines"),
    [
        ("MEMFOF --pretrained_name sintel", ["inference_scale: 2", "model_iterations: 16"]),
        ("MEMFOF --pretrained", ["inference_scale: 1", "model_iterations: 8"]),
        ("MEMFOF --pretrained_name sintel --model_iterations 4", ["model_iterations: 4"]),
        ("SEARAFT --model_size L --pretrained_name spring", ["inference_scale: 0.5", "size: L"]),
    ],
)
def test_published_weights_set_their_scale_and_iterations(cli, flags, lines):
    config = cli("--print_config --model", flags).out
    assert all(line in config for line in lines)


def test_each_size_has_its_own_published_weights():
    for size, ending in (("S", "-S@"), ("M", "-M@"), ("L", "-M@")):
        published = SEARAFT.pretrained_for({"size": size})
        assert [*published] == ["sintel", "kitti", "spring", "things"]
        assert all(ending in weights.url for weights in published.values())
    with torch.device("meta"):
        assert [SEARAFT(size).iterations for size in "SML"] == [4, 4, 12]


def test_a_subclass_may_list_weights_of_its_own(cli, register):
    weights = {"mine": runner.Pretrained("file:///mine.pth", "0123abcd", "CC0")}
    register("model", type("Mine", (SEARAFT,), {"pretrained": weights}))
    assert "Mine has mine, and not" in cli.refusal("--model Mine --pretrained_name sintel")
