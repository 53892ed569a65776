"""Validation scores, and the files that inference writes."""

import csv
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from support import (
    LATEST,
    QUICK,
    SMALL,
    Constant,
    logged,
    make_sintel,
    result,
    write_flo,
    write_frame,
)

FIELDS = Path("work/inference/run.epoch-0-flow-field")
IMAGES = Path("work/inference/run.epoch-0-flow-vis")


@pytest.fixture(autouse=True)
def constant(register):
    register("model", Constant)


def frames(names=("f1.png", "f2.png", "f10.png"), size=(21, 35)):
    """Write frames, and return the flags that run inference on them."""
    for name in names:
        write_frame(Path("frames", name), size)
    return "--inference --inference_dataset ImagesFromFolder --inference_dataset_root frames -nw 0"


@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_scores_average_over_images_and_ignore_invalid_pixels(cli, batch_size):
    root = make_sintel(scenes=[("a", 3)])  # two pairs with an EPE of 5
    make_sintel(scenes=[("b", 2), ("c", 2)], size=(9, 11))
    half_unknown = np.full((9, 11, 2), (12.0, 16.0))
    half_unknown[:5] = 1e10
    write_flo(root / "flow/b/frame_0001.flo", (9, 11), half_unknown)
    write_flo(root / "flow/c/frame_0001.flo", (9, 11), (np.nan, 0))
    cli(f"--evaluate --model Constant --validation_dataset_root {root} -b {batch_size} -nw 0")
    assert result()["samples"] == 4
    assert result()["metrics"]["EPE"] == pytest.approx((5 + 5 + 20) / 3)
    assert result()["metrics"]["L1"] == pytest.approx((3.5 + 3.5 + 14 + 0) / 4)


def test_inference_writes_a_full_size_flow_and_image_for_each_pair(cli):
    screen = cli(frames(), "--model Constant --model_u 2 --save_flow --inference_visualize")
    assert sorted(path.name for path in FIELDS.iterdir()) == [
        "000000.flo",
        "000001.flo",
        "index.csv",
    ]
    flow = cv2.readOpticalFlow(str(FIELDS / "000001.flo"))
    assert flow.shape == (21, 35, 2) and (flow == (2, 0)).all()
    image = np.asarray(Image.open(IMAGES / "000001-vis.png"))
    assert image.shape == (21, 35, 3) and (image == (255, 0, 0)).all()
    with (FIELDS / "index.csv").open() as file:
        rows = [
            (r["file"], Path(r["frame1"]).name, Path(r["frame2"]).name)
            for r in csv.DictReader(file)
        ]
    assert rows == [("000000.flo", "f1.png", "f2.png"), ("000001.flo", "f2.png", "f10.png")]
    assert "EPE" not in screen.out and result()["metrics"] == {}
    assert "RANDOM WEIGHTS" in screen.err
    assert screen.out.splitlines()[-1] == f"Results are in {FIELDS} and {IMAGES}"


def test_visualisation_works_without_save_flow_and_zero_flow_is_white(cli):
    cli(frames(), "--model Constant --inference_visualize")
    assert (np.asarray(Image.open(IMAGES / "000000-vis.png")) == 255).all()
    assert not FIELDS.exists()


def test_special_characters_in_file_names_survive_in_the_index(cli, monkeypatch):
    names = ['=1+1,"a".png', "=2\né.png"]
    flags = frames(names)
    monkeypatch.chdir("frames")
    cli(flags, "--inference_dataset_root . --model Constant --save_flow")
    with (FIELDS / "index.csv").open(newline="", encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    assert [row["frame1"], row["frame2"]] == [str(Path(name).absolute()) for name in names]


def test_inference_respects_its_size_batch_and_name_flags(cli):
    flags = frames([f"{number}.png" for number in range(7)])
    cli(
        flags,
        "--model TinyFlow --save_flow --inference_size 10 -1 --name clip --start_epoch 4",
        "--inference_batch_size 2 --inference_n_batches 2",
    )
    files = sorted(Path("work/inference/clip.epoch-3-flow-field").glob("*.flo"))
    assert [cv2.readOpticalFlow(str(file)).shape for file in files] == [(10, 35, 2)] * 4


def test_inference_from_a_checkpoint_ignores_the_stored_name_and_batch_limits(cli):
    root = make_sintel()
    cli(
        SMALL,
        f"--training_dataset_root {root} --name x --inference_n_batches 1 --validation_n_batches 1",
    )
    screen = cli(f"--inference --save_flow --resume work/{LATEST}")
    assert len(list(FIELDS.glob("*.flo"))) == 3 and "RANDOM" not in screen.err
    cli("--evaluate")
    assert result("work/evaluation")["samples"] == 3
    scores = [result(f"work/{side}")["metrics"]["EPE"] for side in ("inference", "evaluation")]
    assert scores[0] == pytest.approx(scores[1], rel=1e-5)


def test_render_validation_writes_flows_at_each_validation(cli):
    cli(
        QUICK,
        "--total_epochs 3 --validation_frequency 2 --render_validation --inference_n_batches 1",
    )
    written = sorted(
        str(path.relative_to("work/inference")) for path in Path("work").rglob("*.flo")
    )
    assert written == [f"run.epoch-{epoch}-flow-field/000000.flo" for epoch in (2, 3)]
    assert result()["samples"] == 3


def test_output_flags_without_inference_warn(cli):
    assert "--save_flow has no effect" in cli(QUICK, "--save_flow").err


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bad_validation_file_is_reported_and_the_epoch_is_saved(cli, workers):
    root = make_sintel()
    damaged = root / "clean/cave/frame_0002.png"
    original = damaged.read_bytes()
    damaged.write_bytes(original[:200])  # its header is fine
    line = cli.refusal(SMALL, f"--training_dataset_root {root} -nw {workers}")
    assert f"--validation_dataset MpiSintelClean: {damaged}: the image is damaged" in line
    damaged.write_bytes(original)
    cli("--resume work")
    assert [(row["phase"], row["step"]) for row in logged()] == [("training", 1), ("validation", 1)]
    assert result()["best"]["epoch"] == 1


def test_an_output_of_the_wrong_size_is_reported(cli, register):
    class Quarter(Constant):
        def forward(self, frames):
            return super().forward(frames)[..., ::4, ::4]

    register("model", Quarter)
    assert "it returned (1, 2, 6, 10), but full-size" in cli.refusal(frames(), "--model Quarter")


def test_a_value_that_a_callback_adds_to_a_record_reaches_the_result(cli, register):
    class Adding:
        def logged(self, record):
            record.values["extra"] = 7.0

    register("callback", Adding)
    cli(QUICK, "--callback Adding")
    assert result()["metrics"]["extra"] == 7
