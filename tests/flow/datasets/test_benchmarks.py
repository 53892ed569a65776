"""Each benchmark's layout, on generated files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from runner import UserError
from runner_flow import datasets
from runner_flow.datasets import sintel_splits
from runner_flow.formats import write_flow
from runner_flow.task import FlowTask
from support import (
    make_hd1k,
    make_kitti,
    make_sintel,
    make_spring,
    make_things,
    write_frame,
    write_truth,
)

SCORED = {"slot": "validation_dataset"}


def numbers(dataset):
    """Return each pair's frame numbers, and its flow's first vector."""
    return [
        (*(int(path.stem) for path in dataset.frame_paths(index)), *flow[:, 0, 0].tolist())
        for index, (_, flow) in enumerate(dataset)
    ]


@pytest.mark.parametrize("layout", [(), ("optical_flow_flo_format", ".flo")])
def test_flying_things_pairs_cameras_and_directions(layout):
    root = make_things("things", *layout)
    final = datasets.FlyingThingsFinal(root)
    assert numbers(final) == [(6, 7, 6, 1), (7, 8, 7, 1), (7, 6, 7, -1), (8, 7, 8, -1)]
    assert "frames_finalpass/TRAIN" in str(final.frame_paths(0)[0]) and final.whole_length == 40_302
    test = datasets.FlyingThingsClean(root / "frames_cleanpass", None, "both", "forward", **SCORED)
    cameras = [
        (pair.first.parent.name, pair.second.parent.name, pair.flow.parent.name)
        for pair in test.pairs
    ]
    assert cameras == [("left",) * 3] * 2 + [("right",) * 3] * 2
    assert "TEST" in test.pairs[0].flow.parts


def test_the_things_subset_pairs_only_what_has_flow():
    for number in range(4):
        write_frame(f"subset/val/image_clean/left/{number:07d}.png")
    for towards, number, u in (("future", 0, 1), ("future", 2, 2000), ("past", 1, -1)):
        write_truth(f"subset/val/flow/left/into_{towards}/{number:07d}.flo", vector=(u, 0))
    listed = numbers(datasets.FlyingThingsClean(Path("subset"), **SCORED))
    np.testing.assert_array_equal(listed, [(0, 1, 1, 0), (2, 3, np.nan, np.nan), (1, 0, -1, 0)])
    with pytest.raises(UserError, match="frames_finalpass"):
        datasets.FlyingThingsFinal(Path("subset"), **SCORED)


@pytest.mark.parametrize(("ending", "step"), [(".pfm", 1), (".flo", 1), (".flo", -1)])
def test_sdhom_is_read_the_right_way_up(ending, step):
    frames, flow = datasets.SyntheticFlow(size=(48, 64), max_motion=3, **SCORED)[0]
    for time in (0, 1):
        Path(f"sd/data/test/t{time}").mkdir(parents=True)
        image = frames[:, time].permute(1, 2, 0).byte().numpy()
        Image.fromarray(image).save(f"sd/data/test/t{time}/00000.png")
    write_flow(f"sd/data/test/flow/00000{ending}", flow.numpy()[:, ::step])
    assert torch.equal(datasets.ChairsSDHomTest(Path("sd"))[0][1], flow)
    forced = datasets.ChairsSDHomTest(Path("sd"), upside_down=step == 1)
    assert torch.equal(forced[0][1], flow.flip(1))
    with pytest.raises(UserError, match="train/t0"):
        datasets.ChairsSDHomTrain(Path("sd"))


def test_kitti_2015_masks_and_grey_frames(capsys):
    root = make_kitti(pairs=3)
    (root / "image_2/000002_11.png").unlink()
    data = datasets.Kitti2015(root.parent, **SCORED)
    assert len(data) == 2 and "000002_11.png" in capsys.readouterr().err
    extras = FlowTask().prepare(data[0], "validation").extras
    assert (extras["valid"].sum(), (extras["valid"] & extras["occluded"]).sum()) == (300, 100)
    frames, flow = datasets.Kitti2015(root, grey=True, truth="flow_noc")[0]
    assert torch.equal(frames[0], frames[2]) and flow[0].isfinite().sum() == 200


def test_kitti_2012_has_two_cameras():
    make_kitti("k/testing", "colored_0", pairs=2, flow=False)
    make_kitti("k/testing", "image_0", pairs=1, flow=False)
    assert [len(datasets.Kitti2012(Path("k"), grey=grey)) for grey in (False, True)] == [2, 1]
    assert datasets.Kitti2012(Path("k"))[0][1] is None


def test_hd1k_never_pairs_across_sequences():
    names = [(pair.first.stem, pair.second.stem) for pair in datasets.HD1K(make_hd1k()).pairs]
    assert names == [(f"00000{s}_00{n}", f"00000{s}_00{n + 1}") for s in (0, 1) for n in (10, 11)]


def test_middlebury_lists_only_scenes_with_ground_truth():
    for scene in ("Army", "Venus"):
        for number in (9, 10, 11):
            write_frame(f"m/other-data/{scene}/frame{number:02d}.png")
    write_truth("m/other-gt-flow/Venus/flow10.flo")
    (pair,) = datasets.Middlebury(Path("m/other-data")).pairs
    assert [path.name for path in pair] == ["frame10.png", "frame11.png", "flow10.flo"]


def test_spring_s_truth_is_twice_as_dense_and_not_halved():
    truth = np.random.default_rng(0).normal(size=(40, 60, 2)).astype("f4")
    root = make_spring(truth=truth)
    assert np.array_equal(datasets.Spring(root)[0][1].permute(1, 2, 0), truth[::2, ::2])
    held_out = datasets.Spring(root.parent, "sea_raft", **SCORED)
    assert {pair.first.parts[-3] for pair in held_out.pairs} == {"0045"} and len(held_out) == 4
    assert [path.name[-8:] for path in held_out.pairs[1][:2]] == ["0002.png", "0001.png"]
    four = held_out[0].extras["fine_flow"][..., 3, 5]
    assert np.array_equal(four, truth[6:8, 10:12].reshape(4, 2))
    assert datasets.Spring(root, "sea_raft").covers == ("Spring/0001",)


@pytest.mark.parametrize(
    ("split", "lengths"),
    [
        ("all", [1041, 1041]),
        ("flownet", [908, 133]),
        ("maskflownet", [816, 225]),
        ("ptlflow", [776, 265]),
    ],
)
def test_sintel_s_splits_have_their_published_sizes(split, lengths):
    assert [sintel_splits.length_of(split, trains) for trains in (True, False)] == lengths


def test_a_sintel_split_divides_a_scene():
    root = make_sintel(scenes=[("alley_1", 2), ("cave_4", 27)], size=(4, 4))
    training = datasets.MpiSintelFinal(root, split="flownet")
    scored = datasets.MpiSintelClean(root, split="flownet", **SCORED)
    assert len(training) == 25 and [pair.first.stem[-2:] for pair in scored.pairs] == ["25", "26"]
    assert not {*training.covers} & {*scored.covers}
    shutil.rmtree(root / "clean/cave_4")
    with pytest.raises(UserError, match="none of the 1 pairs is in its validation part"):
        datasets.MpiSintelClean(root, split="flownet", **SCORED)


def test_sintel_s_unmatched_pixels_are_occluded_or_leave_the_frame():
    root = make_sintel(scenes=[("a", 2)])  # its flow is (3, 4)
    mask = np.zeros((20, 30), np.uint8)
    mask[0, :5] = 255
    (root / "occlusions/a").mkdir(parents=True)
    Image.fromarray(mask).save(root / "occlusions/a/frame_0001.png")
    assert (~datasets.MpiSintelClean(root, **SCORED)[0].extras["occluded"]).sum() == 16 * 27 - 5


@pytest.mark.parametrize(
    "dataset", [d for d in datasets.DATASETS if d is not datasets.SyntheticFlow]
)
def test_a_wrong_folder_says_what_was_expected(cli, dataset):
    write_frame("data/other/deeper/a.png")
    line = cli.refusal("--training_dataset", dataset.__name__, "--training_dataset_root data")
    assert line.startswith("runner: --training_dataset_root: found no ")


@pytest.mark.parametrize(
    ("dataset", "make", "lost", "left"),
    [
        ("FlyingThingsClean", make_things, "frames_cleanpass/TRAIN/A/0000/left/0008.png", 2),
        (
            "FlyingThingsClean",
            make_things,
            "optical_flow/TRAIN/A/0000/into_past/left/OpticalFlowIntoPast_0007_L.pfm",
            3,
        ),
        ("HD1K", make_hd1k, "hd1k_input/image_2/000001_0011.png", 2),
        ("HD1K", make_hd1k, "hd1k_flow_gt/flow_occ/000001_0010.png", 3),
        ("Spring", make_spring, "0045/frame_right/frame_right_0002.png", 6),
    ],
)
def test_a_missing_file_is_named(capsys, dataset, make, lost, left):
    root = make()
    getattr(datasets, dataset)(root)
    assert not capsys.readouterr().err
    (root / lost).unlink()
    assert len(getattr(datasets, dataset)(root)) == left and lost in capsys.readouterr().err


def test_things_with_forward_flow_only(capsys):
    root = make_things()
    shutil.rmtree(root / "optical_flow/TRAIN/A/0000/into_past")
    assert len(datasets.FlyingThingsClean(root)) == 2
    output = capsys.readouterr()
    assert "has only into_future" in output.out and not output.err
    with pytest.raises(UserError, match="has only into_future"):
        datasets.FlyingThingsClean(root, directions="backward")
