"""Models that see the frames before a pair, in datasets, in augmentation and in `runner flow`."""

from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from footage import PLACES, motions, scene_image, write_frames, write_video
from runner import UserError
from runner_flow import FlowEstimator
from runner_flow.augmentation import Augmented
from runner_flow.datasets import (
    FlowPairs,
    FlyingThingsClean,
    ImagesFromFolder,
    MpiSintelClean,
    Spring,
    Video,
)
from runner_flow.formats import read_frame
from runner_flow.inference.tiling import estimate_in_tiles
from runner_flow.ops import lands_inside, warp
from runner_flow.task import FlowTask
from support import (
    contents,
    logged,
    make_chairs,
    make_sintel,
    make_things,
    write_frame,
    write_truth,
)

VALIDATION = "validation_dataset"
#: Where the scene is in each frame. None stands for a frame of another scene.
WITH_CUT = [(0, 0), (1, 0), (3, 1), None, None, None]


class Triple(nn.Module):
    """Reads both of the middle frame's exact motions from the colours of `scene_image`."""

    earlier_frames = 1
    size_multiple = 1
    calls: ClassVar = []

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, frames):
        previous, current, following = frames[:, :2].unbind(2)
        if frames.any():  # skip the blank frames that measure its memory
            Triple.calls.append(tuple(frames[0, 0, :, 0, 0].int().tolist()))
        return {"flow": current - following + self.bias, "past_flow": current - previous}


@pytest.fixture
def calls(register):
    """Register --model Triple, and return the red of each call's three top left pixels."""
    register("model", Triple)
    Triple.calls.clear()
    return Triple.calls


def clip_with_cut():
    other = [255 - scene_image(x) - np.uint8([90, 90, 0]) for x in range(len(WITH_CUT))]
    return [scene_image(*place) if place else other[n] for n, place in enumerate(WITH_CUT)]


def wanting(dataset, count):
    model, task = nn.Identity(), FlowTask(crop_size=(-1, -1))
    model.earlier_frames = count
    task.adapt_to_model(model, [dataset])
    return lambda index, phase="validation": task.prepare(dataset[index], phase)


def stacked(*paths):
    return torch.from_numpy(np.stack([read_frame(path) for path in paths], 1))


def test_sintel_repeats_the_first_frame_of_each_scene():
    root = make_sintel(scenes=(("alley", 4), ("cave", 2)))
    dataset = MpiSintelClean(root, slot=VALIDATION)
    read = wanting(dataset, 2)
    for index, (scene, numbers) in enumerate(
        [("alley", "1112"), ("alley", "1123"), ("alley", "1234"), ("cave", "1112")]
    ):
        paths = [root / f"clean/{scene}/frame_000{number}.png" for number in numbers]
        assert torch.equal(read(index).inputs, stacked(*paths))
    assert wanting(dataset, 0)(2).inputs.shape[1] == 2


def test_things_follows_each_direction_and_labels_the_past_flow():
    root = make_things()
    folder = root / "frames_cleanpass/TRAIN/A/0000/left"
    for number in (6, 7, 8):
        write_frame(folder / f"{number:04d}.png", seed=number)
    dataset = FlyingThingsClean(root)
    read, seen = wanting(dataset, 1), {}
    for index, pair in enumerate(dataset.pairs):
        sample = read(index, "training")
        first, second = int(pair.first.stem), int(pair.second.stem)
        before = 2 * first - second if first == 7 else first
        paths = [folder / f"{number:04d}.png" for number in (before, first, second)]
        assert torch.equal(sample.inputs, stacked(*paths))
        is_known = sample.extras["past_valid"].all()
        seen[first, second] = sample.extras["past_target"][:, 0, 0].tolist() if is_known else None
    assert seen == {(6, 7): None, (7, 8): [7, -1], (7, 6): [7, 1], (8, 7): None}


def test_spring_s_past_flow_is_at_the_frames_resolution():
    for number in (1, 2, 3):
        write_frame(f"spring/0001/frame_left/frame_left_{number:04d}.png", seed=number)
    for name, number, u in (("FW", 1, 1), ("FW", 2, 2), ("BW", 2, -1), ("BW", 3, -2)):
        path = f"spring/0001/flow_{name}_left/flow_{name}_left_{number:04d}.flo5"
        write_truth(path, (40, 60), (u, 0))
    sample = wanting(Spring("spring", cameras="left"), 1)(1, "training")
    assert (sample.target[0] == 2).all() and (sample.extras["past_target"][0] == -1).all()
    assert torch.equal(sample.inputs, stacked(*sorted(Path("spring/0001/frame_left").iterdir())))


def test_flow_pairs_are_chained_unless_the_frame_before_is_ambiguous():
    for seed, name in enumerate("abcde"):
        write_frame(f"{name}.png", seed=seed)
    write_truth("f.flo")
    rows = [f"{first}.png,{second}.png,f.flo" for first, second in ("bc", "ab", "ec", "cd")]
    Path("pairs.csv").write_text("\n".join(rows))
    read = wanting(FlowPairs(Path("pairs.csv"), slot=VALIDATION), 1)
    assert torch.equal(read(0).inputs, stacked("a.png", "b.png", "c.png"))
    assert torch.equal(read(3).inputs, stacked("c.png", "c.png", "d.png"))


@pytest.mark.parametrize("kind", ["video", "folder"])
def test_footage_starts_again_at_a_scene_cut(kind):
    images = clip_with_cut()
    Path("frames").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(f"frames/{number}.png")
    dataset = ImagesFromFolder(Path("frames"), slot=VALIDATION)
    if kind == "video":
        dataset = Video(write_video("clip.mp4", images), slot=VALIDATION)
    read = wanting(dataset, 1)
    for index, numbers in enumerate(["001", "012", "123", "334", "345"]):
        assert torch.equal(read(index).inputs, stacked(*(f"frames/{n}.png" for n in numbers)))


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_augmentation_keeps_both_flows_true(seed, is_sparse):
    places = [(-2, 1), (0, 0), (3, 2)]
    frames = torch.stack(
        [torch.from_numpy(scene_image(*p, (60, 80))).permute(2, 0, 1) for p in places], 1
    )
    flows = torch.tensor([3.0, 2, -2, 1]).view(4, 1, 1).repeat(1, 60, 80)
    data = Augmented(crop_size=(24, 24), scale=(0, 0.5), rotation=20, flips=(0.5, 0.5), shake=0.02)
    data.is_sparse = is_sparse
    torch.manual_seed(seed)
    (previous, current, following), flows = (
        part.unbind(1) if part.ndim == 4 else part for part in data.augment(frames.float(), flows)
    )
    for other, flow in zip((following, previous), flows.split(2), strict=True):
        usable = (flow.isfinite().all(0) & lands_inside(flow[None])[0, 0])[2:-2, 2:-2]
        difference = (warp(other[None], flow[None])[0] - current)[:, 2:-2, 2:-2][:, usable]
        assert difference.abs().median() < 0.05 and usable.sum() > 50


def test_the_eraser_spares_the_earlier_frames_and_colours_change_alike():
    frames = 255 * torch.rand(3, 1, 60, 80).repeat(1, 3, 1, 1)
    changed, _ = Augmented(colour=0.4, eraser=1).augment(frames, torch.zeros(2, 60, 80))
    assert torch.equal(changed[:, 0], changed[:, 1]) and not torch.equal(
        changed[:, 0], frames[:, 0]
    )
    assert not torch.equal(changed[:, 1], changed[:, 2])


def test_tiles_follow_the_motion_in_every_frame():
    images = [torch.from_numpy(scene_image(x, 0, (20, 90))).permute(2, 0, 1) for x in (-6, 0, 6)]
    seen = []

    def estimate(frames, start):
        red = frames[0, 0, :, 0, 0]
        seen.append((red - red[1]).tolist())
        flow = frames[:, :2, 1] - frames[:, :2, 2]
        return flow if frames.shape[-2] == 20 else flow * frames.shape[-1] / 90

    flow = estimate_in_tiles(estimate, torch.stack(images, 1)[None].float(), None, (20, 40))
    assert seen[2] == [0, 0, 0] and (flow[0, 0] - 6).abs().max() < 1e-4


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_trains_and_validates_on_three_frames(cli, calls, workers):
    write_frames(PLACES[:3])
    for number in (0, 1):
        write_truth(f"frames/{number}.flo", vector=(1, 0))
    data = "FlowPairs --X_dataset_frames1 frames/*.png --X_dataset_flows frames/*.flo"
    slots = [f"--{s}_dataset {data.replace('X', s)}" for s in ("training", "validation")]
    cli("--model Triple --total_epochs 1 -b 1 --crop_size 20 30", *slots, f"-nw {workers}")
    assert sorted(calls) == 2 * [(100, 99, 97)] + 2 * [(100, 100, 99)]
    assert logged(phase="validation")[-1]["EPE"] == pytest.approx(2**0.5 / 2, abs=0.01)


def test_a_run_says_when_its_data_has_no_earlier_frames(cli, calls):
    flags = "--evaluate --model Triple -nw 0 --validation_dataset"
    chairs = cli(flags, "FlyingChairs --validation_dataset_root", make_chairs())
    assert "FlyingChairs has no frames before its pairs" in chairs.out
    assert "no frames before" in cli(flags, "SyntheticFlow --validation_dataset_length 1").out
    assert (
        "no frames before"
        not in cli(flags, "MpiSintel --validation_dataset_root", make_sintel()).out
    )


def test_more_frames_than_the_model_asks_for_are_refused():
    with pytest.raises(UserError, match=r"use_earlier_frames\(count\)"):
        FlowTask().prepare(torch.zeros(3, 3, 8, 8), "validation")


def test_runner_flow_takes_the_backward_flow_from_the_next_pair(cli, calls):
    flags = "flow frames --model Triple --output out --backward --confidence --occlusion"
    write_frames(PLACES[:4])
    cli(flags)
    assert [*motions().values()] == [(1, 0), (2, 1), (3, 0)]
    assert [*motions("out/backward").values()] == [(-1, 0), (-2, -1), (-3, 0)]
    assert calls == [(100, 100, 99), (100, 99, 97), (99, 97, 94), (94, 94, 97)]

    whole = contents("out")
    Path("out/flow/1.flo").unlink()
    calls.clear()
    cli(flags)
    assert contents("out") == whole and calls == [(100, 99, 97), (99, 97, 94)]


def test_runner_flow_never_mixes_the_frames_of_two_scenes(cli, calls):
    images = clip_with_cut()
    cli("flow", write_video("clip.mp4", images), "--model Triple --output out --backward")
    number_of = {int(image[0, 0, 0]): str(n) for n, image in enumerate(images)}
    passes = ["".join(number_of[red] for red in call) for call in calls]
    assert passes == ["001", "012", "221", "123", "332", "334", "345", "554"]


def test_the_estimator_takes_earlier_frames(calls):
    estimator, images = FlowEstimator(model="Triple"), [scene_image(*place) for place in PLACES]
    estimator(*images[2:4]), estimator(*images[2:4], earlier=images[:2])
    assert calls == [(97, 97, 94), (99, 97, 94)]
    with pytest.raises(UserError, match="a list of frames"):
        estimator(*images[2:4], earlier=images[1])
    with pytest.raises(UserError, match="sizes differ"):
        estimator(*images[2:4], earlier=[images[1][:5]])


def test_a_subclass_s_own_augmentation_never_gets_a_second_flow():
    class Mirrored(FlyingThingsClean):
        def augment(self, frames, flow):
            assert len(flow) == 2
            return frames.flip(-1), flow.flip(-1) * torch.tensor([-1, 1]).view(2, 1, 1)

    dataset = Mirrored(make_things())
    read = wanting(dataset, 1)
    assert not any(read(n, "training").extras["past_valid"].any() for n in range(len(dataset)))
