from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner import UserError
from runner_flow.datasets import (
    FlyingChairs,
    ImagesFromFolder,
    MpiSintel,
    MpiSintelClean,
    MpiSintelFinal,
)
from runner_flow.datasets.chairs import read_split_file
from support import make_chairs, make_sintel, write_frame


def first_frames(dataset):
    return [dataset.frame_paths(index)[0].name for index in range(len(dataset))]


def test_a_sintel_sample():
    root = make_sintel()
    pixels = [write_frame(root / f"final/cave/frame_000{n}.png", seed=10 + n) for n in (1, 2)]
    for dataset in (MpiSintelFinal(root), MpiSintel(root, dstype="final")):
        *_, (frames, flow) = samples = list(dataset)
        assert len(samples) == 3  # never a pair across two scenes
        assert np.array_equal(frames.permute(1, 2, 3, 0), pixels)
        assert flow[:, 0, 0].tolist() == [3, 4]


@pytest.mark.parametrize(
    "given", ["sintel", "sintel/training", "sintel/training/final", "sintel/training/flow"]
)
def test_a_sintel_root_one_level_off_is_found(given):
    make_sintel("sintel/test", flow=False)
    root = make_sintel()
    assert MpiSintelClean(given).pairs[0].flow.samefile(root / "flow/alley/frame_0001.flo")


def test_the_test_split_has_no_flow():
    assert [flow for _, flow in MpiSintelClean(make_sintel(flow=False))] == [None] * 3


def test_the_error_names_the_expected_files():
    make_sintel()
    Path("sintel/training/empty").mkdir()
    with pytest.raises(
        UserError, match=r"no clean/<scene>/frame_0001.png in sintel/training/empty"
    ):
        MpiSintelClean("sintel/training/empty")


def test_two_candidate_roots_are_refused():
    make_sintel("all/a")
    make_sintel("all/b")
    with pytest.raises(UserError, match=r"several folders in all hold data \(a, b\)"):
        MpiSintelClean("all")


def test_gaps_are_reported_and_stray_files_ignored(capsys):
    root = make_sintel(scenes=[("a", 6)])
    (root / "clean/a/frame_0003.png").unlink()
    (root / "flow/a/frame_0005.flo").unlink()
    for stray in (
        "clean/.DS_Store",
        "clean/README",
        "clean/a/._frame_0003.png",
        "clean/a/Thumbs.db",
    ):
        (root / stray).write_text("stray")
    assert first_frames(MpiSintelClean(root)) == ["frame_0001.png", "frame_0004.png"]
    assert "3 pairs are left out" in capsys.readouterr().err


def test_replicates_lengthen_only_training(capsys):
    root = make_sintel()
    assert first_frames(MpiSintelClean(root, 2)) == 2 * first_frames(MpiSintelClean(root))
    assert len(MpiSintelClean(root, 2, slot="validation_dataset")) == 3
    assert "--validation_dataset_replicates has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({}, [3, 5]),
        ({"slot": "validation_dataset"}, [4]),
        ({"slot": "inference_dataset"}, [3, 4, 5]),
        ({"split": "validation"}, [4]),
        ({"split": "all"}, [3, 4, 5]),
    ],
)
def test_the_chairs_split_goes_by_sample_number(options, numbers):
    make_chairs(numbers=(3, 4, 5), marks="2\n2\n1\n2\n1\n")
    assert first_frames(FlyingChairs("chairs", **options)) == [f"{n:05d}_img1.ppm" for n in numbers]


@pytest.mark.parametrize(
    ("marks", "cause"),
    [
        (None, "validation needs FlyingChairs_train_val.txt"),
        ("1\n2\n", "lists 2 samples, but not number 3"),
        ("1\n1\n1\n", "none of the 3 pairs"),
        ("1\n<html>", "line 2: expected 1 or 2"),
        ("1\n\n2\n1\n", "line 2: expected 1 or 2"),
    ],
)
def test_an_impossible_split_is_refused(marks, cause):
    with pytest.raises(UserError, match=cause):
        FlyingChairs(make_chairs(marks=marks), split="validation")


@given(
    marks=st.lists(st.sampled_from("12"), min_size=1),
    ending=st.sampled_from(["\n", "\r\n", "\r", " \n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    trailing=st.integers(0, 3),
)
def test_the_split_file_reads_however_it_was_saved(marks, ending, encoding, trailing):
    Path("split.txt").write_bytes((ending.join(marks) + ending * trailing).encode(encoding))
    assert read_split_file(Path("split.txt")) == marks


def test_blank_lines_are_skipped_if_the_split_file_is_complete():
    Path("split.txt").write_text("\n1\n\n2\n" * 11436)
    assert read_split_file(Path("split.txt")) == ["1", "2"] * 11436


def test_a_folder_s_frames_come_in_natural_order():
    for name in ("f10.PNG", "f2.png", "F1.png", "cover.jpg", ".hidden.png"):
        write_frame(Path("clip/frames", name))
    Path("clip/frames/notes.txt").write_text("stray")
    for root in ("clip/frames", "clip"):
        assert first_frames(ImagesFromFolder(root)) == ["F1.png", "f2.png"]


def test_iext():
    for name in ("1.jpg", "2.jpg", "1.png", "2.png", "3.png"):
        write_frame(name)
    assert first_frames(ImagesFromFolder(".", iext=".JPG")) == ["1.jpg"]
    with pytest.raises(UserError, match=r"two \.bmp frames, and \. holds 2 \.jpg, 3 \.png"):
        ImagesFromFolder(".", iext="bmp")


def test_each_file_name_prefix_is_its_own_sequence():
    for name in ("cam1_0001", "cam1_0002", "cam2_0002", "cam2_0003"):
        write_frame(f"mine/clean/a/{name}.png")
    assert first_frames(MpiSintelClean("mine")) == ["cam1_0001.png", "cam2_0002.png"]
