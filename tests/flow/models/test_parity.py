"""Parity with the outputs of the reference implementations, and with scores on real data."""

import runpy

import numpy as np
import pytest
import torch

import runner
from runner_flow import models
from runner_flow.formats import read_frame
from runner_flow.losses import L1Loss, L2Loss, MultiScale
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


@torch.no_grad()
def test_losses_match_the_reference_values(shared, frames):
    model, _ = seeded_model(shared, "FlowNet2S")
    flow, flows = model.eval()(frames), model.train()(frames)
    y, x = torch.meshgrid(torch.arange(128), torch.arange(192), indexing="ij")
    target = torch.stack([0.05 * x - 4, 3 - 0.03 * y])[None]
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
