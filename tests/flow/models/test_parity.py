"""Parity with the outputs of the reference implementations, and with scores on real data."""

import runpy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import runner
from runner.config.config import Layer
from runner.config.instantiate import build
from runner.config.resolve import resolve
from runner.model.model_and_loss import run_model
from runner_flow import FlowEstimator, estimate_flow, models
from runner_flow.formats import read_flow, read_frame
from runner_flow.losses import L1Loss, L2Loss, MultiScale
from runner_flow.task import FlowTask
from support import Constant, result


@pytest.fixture(scope="module")
def frames(shared):
    pair = [read_frame(shared / f"parity/frames/frame_{number}.png") for number in (1, 2)]
    return torch.from_numpy(np.stack(pair, axis=1))[None]


def seeded_weights(shared, manifest):
    return runpy.run_path(shared / "parity/seeded_weights.py")["seeded_state_dict"](manifest)


def seeded_model(shared, name, batch_norm=False):
    manifest = f"{name}-batchNorm" if batch_norm else name
    weights = seeded_weights(shared, manifest)
    with torch.device("meta"):
        model = getattr(models, name)(batchNorm=batch_norm)
    model.load_state_dict(weights, assign=True)
    return model, np.load(shared / f"parity/{manifest}.npz")


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("suffix", ["S", "C", "SD", "CS", "CSS", ""])
@torch.no_grad()
def test_flownet2_matches_the_reference_flow(shared, frames, suffix, batch_norm):
    model, reference = seeded_model(shared, f"FlowNet2{suffix}", batch_norm)
    np.testing.assert_allclose(model.eval()(frames)[0], reference["flow"], rtol=0, atol=1e-3)
    if suffix in ("S", "C", "SD") and not batch_norm:
        for level, flow in zip(range(2, 7), model.train()(frames), strict=True):
            expected = reference[f"train_flow{level}"]
            np.testing.assert_allclose(20 * flow[0], 20 * expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("reference", "name", "iterations"),
    [
        ("raft-small", "RAFTSmall", 12),
        ("RAFT", "RAFT", 3),
        ("torchvision-raft_small", "RAFTSmall", 3),
        ("torchvision-raft_large", "RAFT", 3),
    ],
)
@torch.no_grad()
def test_raft_matches_the_reference_flow(shared, frames, reference, name, iterations):
    path = shared / "data/weights/raft-small.pth"
    if reference != "raft-small":
        path = "seeded.pth"
        torch.save(seeded_weights(shared, reference), path)
    model = runner.load_model(path, model_iterations=iterations)
    assert type(model).__name__ == name
    expected = np.load(shared / f"parity/{reference}.npz")["flow"]
    np.testing.assert_allclose(model(frames)[0], expected, rtol=0, atol=1e-2)


def saved_as_safetensors(shared, manifest):
    save_file(seeded_weights(shared, manifest), "model.safetensors")
    return np.load(shared / f"parity/{manifest}.npz")


def assert_thinned_close(actual, expected):
    np.testing.assert_allclose(actual[0, :, ::3, ::3].detach(), expected, rtol=0, atol=2e-3)


def target_flow():
    y, x = torch.meshgrid(torch.arange(128), torch.arange(192), indexing="ij")
    return torch.stack([0.05 * x - 4, 3 - 0.03 * y])[None]


@pytest.mark.parametrize("manifest", ["NeuFlow2", "SEARAFT-S", "SEARAFT-M"])
def test_runner_flow_gives_the_reference_flow_from_a_bare_file(cli, shared, frames, manifest):
    reference = saved_as_safetensors(shared, manifest)
    pair = [shared / f"parity/frames/frame_{number}.png" for number in (1, 2)]
    cli("flow", *pair, "--weights model.safetensors")
    flow = read_flow("work/frame_1-flow/flow/frame_1.flo")
    np.testing.assert_allclose(flow, reference["flow"], rtol=0, atol=2e-3)
    cropped = estimate_flow(*frames[0, ..., :123, :171].unbind(1), weights="model.safetensors")
    assert_thinned_close(torch.from_numpy(cropped)[None], reference["cropped_flow"])


@pytest.mark.parametrize(
    ("manifest", "value", "norms"),
    [
        ("SEARAFT-S", 24.80715, {"cnet.conv1": 5.6697, "fnet.conv1": 5.7920}),
        ("SEARAFT-M", 34.47772, {"cnet.conv1": 6.5229, "fnet.conv1": 3.4057}),
        ("NeuFlow2", 298.4882, {"backbone.block_8_1.conv1": 32.163, "refine_s16.conv3": 187.45}),
    ],
)
def test_training_matches_the_reference_loss_and_gradients(shared, frames, manifest, value, norms):
    reference = saved_as_safetensors(shared, manifest)
    model, task = runner.load_model("model.safetensors").train(), FlowTask()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.eval()
    (flow, predictions), others = output = run_model(task, model, frames)
    first = predictions.at_full_size(len(predictions) - 1, 128, 192)
    if manifest == "NeuFlow2":
        assert_thinned_close(first, reference["coarse_flow"])
        assert_thinned_close(flow, reference["train_flow"])
    else:
        assert_thinned_close(first, reference["first_flow"])
        assert_thinned_close(others["mixture"][0], reference["info"])

    config = resolve([Layer("test", {"model": type(model).__name__})])
    valid = (torch.arange(192) >= 48).expand(1, 128, 192)
    extras = {"valid": valid, **others}
    loss, _ = task.compute_loss(build(config, "loss"), output.main, target_flow(), extras).values()
    loss.backward()
    assert loss.item() == pytest.approx(value, rel=1e-4)
    found = {name: model.get_submodule(name).weight.grad.norm().item() for name in norms}
    assert found == pytest.approx(norms, rel=1e-3)


@pytest.mark.slow
def test_memfof_matches_the_reference_on_three_frames_and_on_a_pair(shared, frames):
    reference = saved_as_safetensors(shared, "MEMFOF")
    estimator = FlowEstimator(weights="model.safetensors", model_iterations=3)

    def doubled(frame):
        return frame.repeat_interleave(2, -1).repeat_interleave(2, -2).numpy()

    first, second = frames[0].unbind(1)
    outputs = estimator.outputs([*map(doubled, (second.flip(-1), first, second))])
    for ours, theirs in {"flow": "flow", "past_flow": "backward_flow", "mixture": "info"}.items():
        assert_thinned_close(torch.from_numpy(outputs[ours])[None], reference[theirs])
    cropped = estimator(*(doubled(frame[:, :123, :171]) for frame in (first, second)))
    assert_thinned_close(torch.from_numpy(cropped)[None], reference["cropped_flow"])


@torch.no_grad()
def test_losses_match_the_reference_values(shared, frames):
    model, _ = seeded_model(shared, "FlowNet2S")
    flow, flows = model.eval()(frames), model.train()(frames)
    target = target_flow()
    for loss, output, label, value in [
        (L1Loss(), flow, "L1", 4.199002),
        (L1Loss(), flows, "L1", 4.199002),
        (MultiScale(), flow, "MultiScale-L1", 4.199002),
        (L2Loss(), flow, "L2", 6.482227),
        (MultiScale(), flows, "MultiScale-L1", 0.123787),
        (MultiScale(), tuple(flows), "MultiScale-L1", 0.123787),
        (MultiScale(norm="L2"), flows, "MultiScale-L2", 0.191758),
    ]:
        values = {name: tensor.item() for name, tensor in loss(output, target).items()}
        assert list(values) == [label, "EPE"]
        assert values == pytest.approx({label: value, "EPE": 6.482227}, abs=1e-4)


@pytest.mark.parametrize(
    ("dataset", "root", "batch", "samples", "published"),
    [
        ("MpiSintelClean", "MPI-Sintel/training", 3, 3, (16.6989, 1.9577, 12.07)),
        ("MpiSintelFinal", "MPI-Sintel", 3, 4, (24.9484, 11.7837, 33.20)),
        ("Middlebury", "Middlebury", 3, 4, (4.1353, 0.3965, 1.06)),
        ("Kitti2015", "KITTI2015", 1, 2, (13.6705, 1.1962, 7.74)),
        (
            "FlyingChairs --validation_dataset_split all",
            "FlyingChairs",
            1,
            6,
            (4.3497, 1.3385, 7.30),
        ),
    ],
)
@pytest.mark.slow
def test_raft_small_on_real_data(cli, shared, dataset, root, batch, samples, published):
    flags = f"--evaluate --worst_pairs 1 -b {batch} --validation_dataset {dataset}"
    flags += " --validation_dataset_root"
    weights = shared / "data/weights/raft-small.pth"
    assert not cli(flags, shared / "data/flow" / root, "--weights", weights).err
    scores = result()["metrics"]
    assert result()["samples"] == samples and result()["partial"]
    assert (scores["zero_flow_EPE"], scores["EPE"]) == pytest.approx(
        published[:2], abs=1e-4, rel=1e-4
    )
    assert scores["Fl"] == pytest.approx(published[2], abs=0.01)


def test_zero_flow_on_kitti_2012(cli, register, shared):
    register("model", Constant)
    root = shared / "data/flow/KITTI2012"
    flags = "--evaluate --model Constant --validation_dataset Kitti2012"
    cli(flags, "--validation_dataset_root", root, "--save colour")
    grey = "--validation_dataset_grey --validation_dataset_truth flow_noc"
    cli(flags, "--validation_dataset_root", root, grey, "--save grey")
    mean = sum(result(run)["metrics"]["EPE"] for run in ("colour", "grey")) / 2
    assert mean == pytest.approx(31.2302, abs=1e-4)
