"""`--strategy Distill` on flow, the recipe `flow/adapt` and its dataset."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from torch import nn

from footage import scene_image, write_frames, write_video
from runner.samples import Batch, stack_by_shape
from runner_flow.clips.dataset import Footage
from runner_flow.datasets import Video
from runner_flow.distillation import FlowDistillLoss
from runner_flow.task import FlowTask
from support import QUICK, Constant, flow_in, logged, make_sintel, same_weights

SIZE = (40, 56)


class Oracle(nn.Module):
    """The exact flow of `scene_image`. It records the frames' shapes and their first red values."""

    size_multiple, calls = 1, []

    def __init__(self, earlier: int = 0):
        super().__init__()
        self.earlier_frames, self.unused = earlier, nn.Parameter(torch.zeros(1))

    def forward(self, frames):
        if frames.any():  # skip the blank frames that measure its memory
            Oracle.calls.append((tuple(frames.shape[-2:]), frames[0, 0, :, 0, 0].tolist()))
        return frames[:, :2, -2] - frames[:, :2, -1]


@pytest.fixture
def adapting(register):
    """Return the flags of `flow/adapt` on ten frames that move by (2, 1)."""
    register("model", Oracle), register("model", Constant)
    Oracle.calls.clear()
    torch.save(Oracle().state_dict(), "oracle.pth")
    write_video("clip.mp4", [scene_image(2 * n, n, SIZE) for n in range(10)])
    return (
        "--config flow/adapt --training_dataset_root clip.mp4 --teacher Oracle -nw 0 -b 2 "
        "--teacher_weights oracle.pth --crop_size 32 32 --save work --strategy_cache cache"
    )


NO_SHAKE = "--training_dataset_shake 0"
#: A student that has one vector for all pixels, and so could not follow a shaking camera.
CONSTANT = f"--model Constant --pretrained false --optimizer_lr 0.3 {NO_SHAKE}"


def test_the_student_reaches_a_teacher_that_runs_once_on_each_whole_pair(cli, adapting):
    augmentation = "--training_dataset_colour 0.4 --training_dataset_noise 9"
    assert not cli(adapting, CONSTANT, augmentation, "--total_steps 60").err
    assert logged(phase="training")[0]["distill_EPE"] > 0.5
    assert logged(phase="validation")[-1]["distill_EPE"] < 0.1
    assert flow_in() == pytest.approx([2, 1], abs=0.1)
    # Seven training pairs and one that is held out, each in both directions.
    assert [size for size, _ in Oracle.calls] == [SIZE] * 16


def test_a_still_camera_shakes_in_training_so_that_the_student_keeps_seeing_motion(cli, adapting):
    write_video("clip.mp4", [scene_image(0, 0, SIZE)] * 10)
    zero_flow = "--model Constant --pretrained false --optimizer_lr 0"
    cli(adapting, zero_flow, "--total_steps 10")
    assert logged(phase="training")[-1]["distill_EPE"] > 0.3
    assert logged(phase="validation")[-1]["distill_EPE"] < 0.01


def test_a_teacher_gets_the_earlier_frames_that_it_wants(cli, adapting):
    for flags in ("--strategy_cache none", "--strategy_clean_view false --crop_size -1 -1"):
        Oracle.calls.clear()
        cli(adapting, CONSTANT, flags, "--teacher_earlier 1 --total_steps 4 -b 1")
        assert any(reds[0] - 4 == reds[1] - 2 == reds[2] for _, reds in Oracle.calls)


def test_tinyflow_is_adapted_and_resumes_exactly(cli, adapting, signal_at):
    flags = f"{adapting} --total_steps 3 --log_frequency 1"
    assert cli.attempt(flags, signal_at(1)).status == 143
    cli("--resume work --callback none")
    cli(flags, "--save whole")
    latest = "TinyFlow_checkpoint.pth.tar"
    assert same_weights(f"work/{latest}", f"whole/{latest}")
    assert [row["step"] for row in logged(phase="validation")] == [0, 3]


@pytest.mark.parametrize(
    "augmentation",
    [{}, {"flips": (0.5, 0.5)}, {"scale": (0, 1), "stretch": 0.3, "rotation": 40, "shake": 0.02}],
)
def test_the_target_is_the_true_flow_of_the_augmented_crop(adapting, augmentation):
    task = FlowTask(crop_size=(16, 20))
    task.adapt_to_teacher(FlowTask(), [], clean_view=True)
    dataset = Video(Path("clip.mp4"), crop_size=(24, 24), **augmentation)
    rows, columns = torch.meshgrid(*map(torch.arange, SIZE), indexing="ij")
    flow = torch.stack([rows / 9, -columns / 7])
    for seed in range(10):
        torch.manual_seed(seed)
        (batch,) = stack_by_shape([(0, task.prepare(dataset[0], "training"))])
        outputs = {"flow": flow[None], "error": torch.ones(1, 1, *SIZE)}
        target, _ = task.teacher_target(outputs, batch)
        torch.manual_seed(seed)
        labelled = dataset.augment(batch.extras["teacher_inputs"][0], flow)
        expected = task.prepare(labelled, "training")
        assert torch.equal(expected.inputs, batch.inputs[0])
        torch.testing.assert_close(target[0], expected.target, rtol=0, atol=1e-3)


def test_pixels_where_the_teacher_is_unsure_count_less():
    flow, target = torch.zeros(1, 2, 1, 2, requires_grad=True), torch.full((1, 2, 1, 2), 3.0)
    target[..., 1] = 6
    losses = FlowDistillLoss(tolerance=2)(flow, target, torch.tensor([[[[0.0, 6.0]]]]))
    losses["WeightedEPE"].backward()
    sure, unsure = flow.grad[0, 0, 0].tolist()
    assert sure == pytest.approx(4 * unsure, rel=1e-3)
    assert losses["EPE"] == pytest.approx(4.5 * 2**0.5)


def first_places(dataset):
    """List how far each pair's two frames have moved to the right."""
    return [tuple((100 - frames[0, :, 0, 0]).tolist()) for frames, _ in dataset]


def test_footage_holds_out_the_end_of_each_clip_of_a_tree():
    Path("clips/day").mkdir(parents=True)
    write_video("clips/a.mp4", [scene_image(x) for x in range(6)])
    write_frames([(x, 0) for x in range(10, 14)], "clips/day/b")
    stack = np.stack([scene_image(x) for x in (20, 21)])
    tifffile.imwrite("clips/c.tif", stack, photometric="rgb")
    kept, held_out = (
        Footage(Path("clips"), 0.5, slot=s) for s in ("training_dataset", "validation_dataset")
    )
    assert sorted(first_places(kept)) == [(0, 1), (1, 2), (10, 11), (20, 21)]
    assert sorted(first_places(held_out)) == [(3, 4), (4, 5), (12, 13)]
    assert kept.covers != held_out.covers
    assert first_places(pickle.loads(pickle.dumps(kept))) == first_places(kept)


def test_footage_spreads_its_pairs_evenly():
    folder = write_frames([(x, 0) for x in range(25)])
    assert first_places(Footage(folder, max_pairs=3, stride=2)) == [(0, 2), (8, 10), (16, 18)]


def test_footage_has_no_pair_across_a_scene_cut():
    ramp = np.tile(np.linspace(0, 255, 30, dtype=np.uint8)[:, None], (20, 1, 3))
    write_video("cut.mp4", [ramp, ramp, 255 - ramp, 255 - ramp])
    assert [torch.equal(*frames.unbind(1)) for frames, _ in Footage(Path("cut.mp4"))] == [True] * 3


def test_footage_that_is_too_short_or_too_small_is_refused(cli, adapting):
    assert "--crop_size: 256×320 is larger than clip.mp4" in cli.refusal(
        adapting, NO_SHAKE, "--crop_size 256 320"
    )
    write_video("clip.mp4", [scene_image(x, size=SIZE) for x in range(4)])
    assert "too few frames to hold out a pair" in cli.refusal(adapting)


def test_labelled_pairs_have_a_clean_view_too(cli, adapting):
    data = f"--training_dataset MpiSintelFinal --training_dataset_root {make_sintel(size=SIZE)}"
    flags = "--training_dataset_colour 0.4 --training_dataset_flips 0.5 0.5 --total_steps 4 -b 3"
    assert "grows" not in cli(adapting, CONSTANT, data, flags, "--skip_validation").err
    assert len([*Path("cache").rglob("*.npz")]) == 2  # One pair is in both scenes.


def test_a_batch_that_a_dataset_made_itself_needs_no_resampling():
    task, flow = FlowTask(), torch.ones(1, 2, 4, 4)
    task.adapt_to_teacher(FlowTask(), [], clean_view=True)
    batch = Batch(torch.zeros(1, 3, 2, 4, 4), None, {}, [0])
    assert task.teacher_target({"flow": flow, "error": flow[:, :1]}, batch)[0] is flow


def test_a_teachers_features_are_those_of_the_forward_direction(cli):
    cli(QUICK, "--save big")
    same = "--weights big --teacher_weights big --optimizer_lr 0 --strategy_pairs refiner"
    cli(QUICK, same, "--strategy Adversarial --strategy_own_size")
    assert logged(phase="validation")[-1]["feature_gap"] < 1e-4
