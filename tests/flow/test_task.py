from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.torch_version import TorchVersion

from runner import UserError
from runner_flow.models import TinyFlow
from runner_flow.task import FlowTask

GRID = torch.stack(torch.meshgrid(torch.arange(10.0), torch.arange(12.0), indexing="ij"))
FRAMES = torch.cat([GRID, GRID[:1]])[:, None].expand(3, 2, 10, 12)


def test_edges_are_repeated_evenly_and_removed_again():
    class Echo(nn.Module):
        size_multiple = 8

        def forward(self, frames):
            self.seen = frames
            return frames[:, :2, 0]

    model = Echo()
    flow, _ = FlowTask().forward(model, FRAMES[None])
    assert model.seen[0, 0, 1, :, 0].tolist() == [0] * 3 + list(range(10)) + [9] * 3
    assert model.seen[0, 1, 1, 0].tolist() == [0] * 2 + list(range(12)) + [11] * 2
    assert torch.equal(flow[0], GRID)


def test_training_crops_frames_and_flow_alike_and_reaches_every_corner():
    torch.manual_seed(0)
    samples = [FlowTask(crop_size=(9, 11)).prepare((FRAMES, GRID), "training") for _ in range(50)]
    assert all(torch.equal(sample.inputs[:2, 0], sample.target) for sample in samples)
    corners = {tuple(sample.target[:, 0, 0].tolist()) for sample in samples}
    assert corners == {(0, 0), (0, 1), (1, 0), (1, 1)}


def test_inference_crops_the_centre_and_validation_does_not_crop():
    task = FlowTask(inference_size=(4, 4))
    assert torch.equal(task.prepare((FRAMES, GRID), "inference").target, GRID[:, 3:7, 4:8])
    assert torch.equal(task.prepare((FRAMES, GRID), "validation").target, GRID)


def test_a_mask_and_nan_both_mark_pixels_invalid():
    flow = GRID.clone()
    flow[0, 0] = torch.nan
    sample = FlowTask().prepare((FRAMES.numpy(), flow, GRID[1] > 0), "validation")
    assert torch.equal(sample.extras["valid"], (GRID > 0).all(0))
    assert sample.target.isfinite().all()


@pytest.mark.parametrize("item", [FRAMES[0], (FRAMES, GRID.permute(1, 2, 0)), (FRAMES, GRID, GRID)])
def test_a_sample_of_the_wrong_shape_is_explained(item):
    with pytest.raises(UserError, match="must be"):
        FlowTask().prepare(item, "validation")


@pytest.mark.parametrize(("min_size", "seen"), [(1, (16, 16)), (20, (24, 24)), ((8, 33), (16, 40))])
def test_frames_are_padded_to_a_model_s_smallest_size(min_size, seen):
    class Echo(nn.Module):
        size_multiple, smallest_size = 8, min_size

        def forward(self, frames):
            assert frames.shape[-2:] == seen
            return frames[:, :2, 0]

    assert torch.equal(FlowTask().forward(Echo(), FRAMES[None])[0][0], GRID)


@pytest.mark.parametrize(
    ("version", "trains", "needed"),
    [("2.9.1", False, "2.11 to run"), ("2.12.0", True, "2.13 to train")],
)
def test_tinyflow_names_the_torch_that_mps_needs(monkeypatch, version, trains, needed):
    model = TinyFlow().train(trains)
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    with pytest.raises(UserError, match=f"needs torch {needed} on MPS"):
        model(SimpleNamespace(device=torch.device("mps")))
