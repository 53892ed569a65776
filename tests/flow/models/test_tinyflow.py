"""TinyFlow's designs and their bundled weights."""

import runpy
import socket
from pathlib import Path

import numpy as np
import pytest
import torch

import runner
from footage import index, texture, write_video
from runner import Choice
from runner_flow import FlowEstimator, estimate_flow
from runner_flow.formats import read_flow
from runner_flow.losses import RobustLoss
from runner_flow.model_call import ModelCall
from runner_flow.models import TinyFlow, recognise_model
from runner_flow.models.tinyflow_full import convex_upsample
from support import LATEST, QUICK, SYNTHETIC, logged, result, same_weights

BUNDLED = TinyFlow.pretrained["video"].path
BENCHMARK = Path(__file__).resolve().parents[3] / "benchmarks/real_pairs.py"


def shifted_pair(u, v, size=(160, 224)):
    """Return two 3×H×W frames of one scene, which moves by (u, v) whole pixels."""
    scene, (height, width) = texture((size[0] + 128, size[1] + 128))[0], size
    return [scene[:, 64 - y :, 64 - x :][:, :height, :width] for x, y in ((0, 0), (u, v))]


def median_epe(flow, u, v):
    return np.median(np.hypot(flow[0] - u, flow[1] - v))


@pytest.mark.parametrize(("name", "design"), [("video", "video"), ("scenes", "full")])
def test_the_weights_are_small_and_recognised(name, design):
    path = TinyFlow.pretrained[name].path
    assert path.stat().st_size <= 4_000_000
    assert recognise_model(runner.load_model(path).state_dict()) == Choice(
        "TinyFlow", {"design": design}
    )
    assert runner.load_predictor(model="TinyFlow", pretrained_name=name).weights_file == path
    assert runner.load_predictor(model="TinyFlow", model_design=design).weights_file == path


def test_pretrained_beats_dis_on_real_pairs(shared):
    benchmark, estimator = runpy.run_path(str(BENCHMARK)), FlowEstimator()
    errors = []
    for _, frames, truth in benchmark["real_pairs"](shared / "data/flow"):
        first, second = frames[:, 0], frames[:, 1]
        flows = [estimator.estimate(first, second), benchmark["dis"](first, second)]
        errors.append([np.nanmean(np.linalg.norm(flow - truth, axis=0)) for flow in flows])
    ours, dis = np.array(errors).T
    assert len(ours) == 21 and dis.mean() == pytest.approx(6.378, abs=0.05)
    assert ours.mean() < 6.378 and (ours < dis).sum() >= 12


@pytest.mark.parametrize("shift", [(0, 0), (1, -2), (-13, 6), (37, 21)])
def test_pretrained_finds_small_and_large_shifts(shift):
    assert median_epe(estimate_flow(*shifted_pair(*shift)), *shift) < 0.5


@pytest.mark.parametrize("levels", [5, 6, 7])
def test_pretrained_works_with_more_levels_than_in_training(levels):
    flow = estimate_flow(*shifted_pair(20, -9, (512, 512)), model_levels=levels)
    assert median_epe(flow, 20, -9) < 0.5


@pytest.mark.parametrize("warm", ["", "--warm_start"])
def test_runner_flow_defaults_to_tinyflow_and_needs_no_network(cli, monkeypatch, tmp_path, warm):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the network was used"))
    frames = [
        shifted_pair(3 * n, 0)[1].permute(1, 2, 0).byte().contiguous().numpy() for n in range(3)
    ]
    assert not cli("flow", write_video("clip.mp4", frames), "--output out", warm).err
    assert median_epe(read_flow("out/flow/000001.flo"), 3, 0) < 0.5
    assert index()["settings"]["model"] == "TinyFlow" and not Path("cache").exists()
    assert "ever more accurate and slower" in " ".join(cli("flow --help").out.split())


@pytest.mark.parametrize("design", ["basic", "full", "video"])
def test_the_coarsest_level_starts_from_the_initial_flow(design):
    torch.manual_seed(0)
    model, frames = TinyFlow(design=design), torch.stack(shifted_pair(0, 0, (128, 128)), 1)[None]
    start = torch.tensor([320.0, -160]).view(1, 2, 1, 1).expand(1, 2, 128, 128)
    coarsest = model(frames, start).at_full_size(-1, 128, 128)
    assert (coarsest - start).abs().median() < 80


def test_each_pass_is_a_prediction():
    counts = [len(TinyFlow(design="full", passes=n)(torch.rand(1, 3, 2, 32, 32))) for n in (1, 3)]
    assert counts == [7, 9]


def test_fine_tuning_starts_from_the_pretrained_weights_and_resumes(cli):
    flags = f"--model TinyFlow --pretrained --loss RobustLoss -b 2 -nw 0 {SYNTHETIC}"
    flags += " --crop_size 32 64 --validation_dataset_size 96 128 --optimizer_lr 1e-5"
    flags += " --devices cpu"  # on a GPU the gradient of a warp does not repeat
    cli(flags, "--total_epochs 2 --save whole")
    cli(flags, "--total_epochs 1")
    cli("--resume work --total_epochs 2")
    before = logged(phase="validation")[0]
    assert before["epoch"] == 0 and before["EPE"] < 0.5 * before["zero_flow_EPE"]
    assert same_weights(f"whole/{LATEST}", f"work/{LATEST}")


def test_a_checkpoint_without_a_design_loads_as_basic(cli):
    cli(QUICK)
    expected, stored = result()["metrics"]["EPE"], torch.load(f"work/{LATEST}", weights_only=True)
    for settings in (stored["config"], stored["training"].get("config", {})):
        settings.pop("model_design", None)
    torch.save(stored, "old.pth.tar")
    cli("--evaluate --resume old.pth.tar -b 2 --save again")
    assert result("again")["metrics"]["EPE"] == pytest.approx(expected)


def test_the_basic_design_has_no_bundled_weights():
    assert runner.load_predictor(model="TinyFlow", model_design="basic").weights_file is None
    assert runner.load_predictor(model="TinyFlow", model_levels=5).weights_file == BUNDLED


@pytest.mark.parametrize(("levels", "size"), [(1, (1, 1)), (4, (37, 51)), (6, (70, 9))])
@pytest.mark.parametrize("design", ["full", "video"])
def test_any_size_trains_and_gives_the_same_flow_in_eval(levels, size, design):
    torch.manual_seed(0)
    model, frames = TinyFlow(levels, design=design), 255 * torch.rand(2, 3, 2, *size)
    (flow, predictions), others = ModelCall().run(model, frames)
    RobustLoss()(predictions, torch.ones_like(flow), **others)["Robust"].backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    assert all(each.isfinite().all() for each in gradients)
    assert levels < 4 or len(gradients) == len([*model.parameters()])
    with torch.no_grad():
        torch.testing.assert_close(
            ModelCall().run(model.eval(), frames[:1]).main[0], flow[:1], atol=1e-2, rtol=0
        )


@torch.no_grad()
def test_half_precision_layers_give_nearly_the_same_flow():
    model, frames = (
        FlowEstimator().predictor.model.cpu(),
        torch.stack(shifted_pair(5, 3, (64, 96)), 1),
    )
    expected = model(frames[None])
    assert (model.half()(frames[None].half()) - expected).abs().mean() < 0.05


def test_convex_upsampling_takes_the_neighbour_that_the_mask_selects():
    flow, mask = torch.arange(8.0).view(1, 2, 2, 2), torch.zeros(1, 9, 4, 2, 2)
    mask[:, 4, ::2] = mask[:, 5, 1::2] = 99  # left: the cell itself; right: the next cell
    rows = convex_upsample(flow, mask.flatten(1, 2))[0, 0, ::2]
    torch.testing.assert_close(rows, torch.tensor([[0.0, 1, 1, 1], [2, 3, 3, 3]]))
