import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from runner_flow.augmentation import Augmented, photometric
from runner_flow.datasets import SyntheticFlow
from runner_flow.ops import warp
from support import LATEST, SMALL, make_sintel, same_weights

SIZE = (60, 84)
Y, X = torch.meshgrid(*(torch.arange(float(side)) for side in SIZE), indexing="ij")
FLOW = torch.stack([4 + 0.06 * X - 0.04 * Y, -3 + 0.05 * X + 0.02 * Y])
# Frame 2's colours are its coordinates, and blue is nearly zero at its border. Interpolation is
# then exact, so a difference in colour is an error of the flow, in pixels.
INSIDE = ((X > 0) & (SIZE[1] - 1 > X) & (Y > 0) & (SIZE[0] - 1 > Y)).float()
FRAMES = torch.stack(
    [torch.stack([X + FLOW[0], Y + FLOW[1], INSIDE]), torch.stack([X, Y, INSIDE])], 1
)


class Sparse(Augmented):
    is_sparse = True


def rebuilding_errors(frames, flow):
    """Return the warping errors where the flow is known and ends inside frame 2."""
    height, width = flow.shape[1:]
    x, y = flow[0] + torch.arange(width), flow[1] + torch.arange(height)[:, None]
    rebuilt = warp(frames[None, :, 1], flow.nan_to_num()[None])[0]
    valid = (x >= 0) & (x <= width - 1) & (y >= 0) & (y <= height - 1) & (rebuilt[2] > 0.9999)
    return (rebuilt - frames[:, 0])[:2, valid].abs()


GEOMETRY = st.fixed_dictionaries(
    {"crop_size": st.sampled_from([(40, 56), (33, 47), SIZE, (-1, 50)])},
    optional={
        "scale": st.sampled_from([(-1.0, 0.0), (0.2, 1.0), (0.5, 0.5)]),
        "stretch": st.floats(0, 0.5),
        "rotation": st.floats(0, 180),
        "shake": st.floats(0, 0.05),
        "flips": st.sampled_from([(1, 0), (0, 1), (0.5, 0.5)]),
        "crop_overshoot": st.just((20, 50)),
    },
)


@settings(max_examples=200)
@given(GEOMETRY, st.integers(0, 2**32), st.booleans())
def test_warping_by_the_new_flow_rebuilds_frame_1(flags, seed, has_holes):
    torch.manual_seed(seed)
    truth = FLOW.masked_fill(has_holes & (torch.rand(SIZE) < 0.05), torch.nan)
    errors = rebuilding_errors(*Augmented(**flags).augment(FRAMES, truth))
    assume(errors.numel() > 100)
    assert errors.max() < 0.02


@given(GEOMETRY, st.integers(0, 2**32))
def test_warping_by_the_new_sparse_flow_rebuilds_frame_1(flags, seed):
    torch.manual_seed(seed)
    truth = FLOW.masked_fill(torch.rand(SIZE) < 0.7, torch.nan)
    frames, flow = Sparse(**flags).augment(FRAMES, truth)
    errors = rebuilding_errors(frames, flow)
    assume(errors.numel() > 20)
    # A vector starts up to half a pixel from its place, and the frames differ there by a little.
    assert errors.max() < 0.3 and flow[0].isfinite().sum() <= truth[0].isfinite().sum()


def test_the_rebuilding_error_detects_a_wrongly_transformed_flow():
    assert rebuilding_errors(FRAMES.flip(3), FLOW.flip(2)).mean() > 3
    assert rebuilding_errors(FRAMES, 1.1 * FLOW).max() > 0.3


def test_sparse_truth_is_never_blended():
    torch.manual_seed(0)
    truth = torch.where(X % 2 == 0, 2.0, -2.0).expand(2, *SIZE)
    for _ in range(10):
        _, flow = Sparse(crop_size=(70, 90), scale=(1, 1)).augment(FRAMES, truth)
        assert (
            flow[0].isnan().any()
            and len(flow[flow.isfinite()].abs().round(decimals=3).unique()) == 1
        )


def test_flips_and_crops_alone_leave_pixels_sharp():
    frames = 255 * torch.rand(3, 2, *SIZE)
    flipped, flow = Augmented(flips=(1, 1)).augment(frames, FLOW)
    torch.testing.assert_close(flipped, frames.flip(2, 3), rtol=0, atol=0.01)
    torch.testing.assert_close(flow, -FLOW.flip(1, 2), rtol=0, atol=1e-4)


def test_the_flags_set_the_range_of_the_random_transforms():
    torch.manual_seed(0)
    right = torch.tensor([1.0, 0]).view(2, 1, 1).expand(2, *SIZE)

    def vectors(**flags):
        draw = Augmented(crop_size=(8, 8), **flags).augment
        return torch.stack([draw(FRAMES, right)[1][:, 0, 0] for _ in range(200)]).T

    zooms = vectors(scale=(0.5, 1))[0].log2()
    zoomed = zooms[zooms > 0.01]
    assert 140 < len(zoomed) < 180 and 0.5 <= zoomed.min() < 0.52 and 0.98 < zoomed.max() <= 1
    assert 19 < torch.atan2(*vectors(rotation=20).flip(0)).rad2deg().abs().max() <= 20
    assert 0.18 < vectors(stretch=0.2)[0].log2().abs().max() <= 0.2
    assert 40 < (vectors(flips=(0.25, 0))[0] < 0).sum() < 65
    assert 0.6 < vectors(shake=0.1)[1].std() < 1.4


def test_a_crop_stays_inside_the_frame_and_overshoot_favours_the_bottom():
    torch.manual_seed(0)
    for _ in range(30):  # a repeated border would bend the ramp
        ramp = Augmented(crop_size=(90, 70), rotation=90, scale=(-2, 0)).augment(FRAMES, FLOW)[0]
        assert ramp[:2, 1].diff(2).abs().max() < 1e-3
    draw = Augmented(crop_size=(50, 50), crop_overshoot=(20, 0)).augment
    tops = torch.stack([draw(FRAMES, FLOW)[0][1, 1, 0, 0] for _ in range(100)]).round()
    assert tops.min() == 0 and 55 < (tops == 10).sum() < 80


def test_photometric_augmentations():
    torch.manual_seed(0)
    frames = (64 + 128 * torch.rand(3, 1, 120, 120)).expand(3, 2, 120, 120)
    together, flow = Augmented(colour=0.4, hue=0.2).augment(frames, FLOW)
    assert flow is FLOW and (together - frames).abs().mean() > 5 and together.min() >= 0
    assert torch.equal(*together.unbind(1))
    assert not torch.equal(
        *Augmented(colour=0.4, asymmetric_colour=1).augment(frames, FLOW)[0].unbind(1)
    )
    assert 0 < (Augmented(noise=5).augment(frames, FLOW)[0] - frames).std() <= 5
    green = photometric.rotate_hue(torch.tensor([255.0, 0, 0]), 1 / 3)
    assert green.tolist() == pytest.approx([0, 255, 0], abs=1e-4)

    erased = Augmented(eraser=1).augment(frames, FLOW)[0]
    changed = (erased != frames).any(0)
    assert not changed[0].any() and changed[1].any()
    torch.testing.assert_close(erased[:, 1, changed[1]].mean(1), frames[:, 1].mean((1, 2)))


def test_only_training_is_augmented(cli):
    plain, asked = (SyntheticFlow(slot="validation_dataset", **f)[0] for f in ({}, {"colour": 1}))
    assert torch.equal(plain[0], asked[0])
    shown = cli("--task flow --help").out
    assert "--training_dataset_rotation" in shown and "--validation_dataset_rotation" not in shown
    assert "only in training" in cli.refusal("--validation_dataset_rotation 5")


def test_a_run_enlarges_small_frames_and_is_the_same_with_workers(cli):
    flags = f"{SMALL} --training_dataset_root {make_sintel()} --crop_size 32 32"
    assert "is larger than" in cli.refusal(flags, "--training_dataset_flips 1 0")
    flags += " --training_dataset_scale -0.5 0.5 --training_dataset_colour 0.4"
    cli(flags)
    cli(flags, "-nw 2 --save workers")
    assert same_weights(f"work/{LATEST}", f"workers/{LATEST}")
