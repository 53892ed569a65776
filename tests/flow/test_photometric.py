from pathlib import Path

import pytest
import torch
from torch import nn

from footage import scene_image, texture, write_video
from runner_flow.inference.occlusion import collision_occlusion, forward_backward_occlusion
from runner_flow.photometric import PhotometricLoss, census_distance, roughness
from support import BEST, SMALL, Constant, flow_in, logged, make_sintel, result

SCENE = texture((40, 60))
FRAMES = torch.stack([SCENE[..., 2:-2, 2:-2], SCENE[..., 3:-1, :-4]], 2)  # moves by (2, -1)


def constant(u, v, size=FRAMES.shape[-2:]):
    return torch.tensor([u, v], dtype=torch.float32).view(1, 2, 1, 1).expand(1, 2, *size)


def test_the_true_flow_minimises_the_loss_under_a_lighting_change():
    relit = FRAMES * torch.tensor([1, 0.7]).view(2, 1, 1) + 20
    flows = [(u, v) for u in range(-3, 4) for v in range(-3, 4)] + [(500, 0)]
    losses = {uv: PhotometricLoss()(constant(*uv), None, relit)["Photometric"] for uv in flows}
    assert min(losses, key=losses.get) == (2, -1)


def test_census_counts_the_neighbours_whose_contrast_changes_sign():
    peak = torch.zeros(1, 1, 3, 3)
    peak[..., 1, 1] = 100
    assert census_distance(peak, -peak, 3)[0, 0, 1, 1] == pytest.approx(8 * 4 / 4.1, abs=1e-3)
    assert not census_distance(peak, peak + 50, 3).any()


def test_smoothness_is_not_enforced_across_image_edges():
    step = torch.zeros(1, 3, 5, 5)
    step[..., 2:] = 1
    assert roughness(4 * step[:, :2], 0 * step, 1, 50) == pytest.approx(0.5)
    assert roughness(4 * step[:, :2], 255 * step, 1, 50) < 1e-9
    slope = torch.arange(5.0).expand(1, 2, 5, 5)
    assert roughness(slope, 0 * step, 2, 50) == 0


def test_the_background_that_an_object_covers_is_occluded():
    forward, backward = torch.zeros(2, 1, 2, 1, 20)
    forward[:, 0, :, 5:10], backward[:, 0, :, 8:13] = 3, -3
    forward[:, 0, :, 19] = 2
    mismatch = torch.zeros(1, 1, 1, 20)
    mismatch[..., 10:13] = 30
    for mask in (
        forward_backward_occlusion(forward, backward),
        collision_occlusion(forward, mismatch),
    ):
        assert mask.flatten().nonzero().flatten().tolist() == [10, 11, 12, 19]


def test_training_on_frames_alone_finds_their_motion(cli, register):
    register("model", Constant)
    write_video("a.mp4", list(FRAMES[0].byte().permute(1, 2, 3, 0).contiguous().numpy()))
    data = "--training_dataset Video --training_dataset_root a.mp4 --training_dataset_replicates 40"
    flags = "--model Constant --optimizer_lr 0.1 --crop_size -1 -1 -b 1 -nw 0 --total_epochs 1"
    cli(flags, data, "--loss PhotometricLoss")
    assert flow_in() == pytest.approx([2, -1], abs=0.3)
    refusal = cli.refusal(flags, data)
    assert "needs ground truth" in refusal
    assert "--loss PhotometricLoss or --strategy Distill does without" in refusal


def test_labels_are_only_logged():
    model = Constant(1.0, 1.0)
    gradients = []
    for target in (None, constant(4, 5)):
        losses = PhotometricLoss()(model(FRAMES), target, FRAMES)
        gradients += torch.autograd.grad(losses["Photometric"], model.flow)
    assert torch.equal(*gradients) and losses["EPE"] == 5


def test_without_labels_the_loss_picks_the_best_checkpoint(cli):
    write_video("a.mp4", [scene_image(x) for x in range(3)])
    data = [
        f"--{slot}_dataset Video --{slot}_dataset_root a.mp4" for slot in ("training", "validation")
    ]
    cli(SMALL, *data, "--loss PhotometricLoss")
    assert "EPE" not in logged()[0] and "Photometric" in result()["best"]["metrics"]
    assert Path("work", BEST).exists()
    cli("check --loss PhotometricLoss --crop_size 16 16", data[0])


def test_an_unlabelled_sample_among_labelled_ones_is_named(cli, register):
    class Patchy:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return FRAMES[0], None if index else constant(2, -1)[0]

    register("dataset", Patchy)
    assert "training sample 1 has none" in cli.refusal(SMALL, "--training_dataset Patchy")


def test_a_loss_that_calls_the_output_inputs_still_gets_the_output(cli, register):
    class Plain(nn.Module):
        def forward(self, inputs, target):
            return (inputs - target).abs().mean()

    register("loss", Plain)
    register("model", Constant)
    cli("--evaluate --model Constant --loss Plain -nw 0 --validation_dataset_root", make_sintel())
    assert result()["metrics"]["Plain"] == 3.5
