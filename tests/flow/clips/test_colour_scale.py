"""The colour scale ignores doubtful flow, and identical frames have none."""

from pathlib import Path

import numpy as np
import pytest
import torch

from footage import FLOW, PLACES, Ruler, index, motions, scene_image, write_frames
from runner_flow import FlowEstimator
from runner_flow.formats import read_frame
from support import Constant, contents

DOUBTING = "--model Guessing --output out"


class Guessing(Ruler):
    """Is exact, except in the top rows. There it guesses 90 px, and says so."""

    def forward(self, frames):
        flow = super().forward(frames)
        error = torch.full_like(flow[:, :1], 0.1)
        flow[:, 0, :5], error[:, :, :5] = 90, 60
        return {"flow": flow, "expected_error": error}


@pytest.fixture(autouse=True)
def models(register, ruler):
    register("model", Guessing), register("model", Constant)


def test_the_scale_of_a_clip_is_that_of_its_confident_flow(cli):
    cli("flow", write_frames(PLACES), DOUBTING)
    assert index()["max_flow"] == 5
    assert [pair["max_flow"] for pair in index()["pairs"]] == [2, 2.24, 3, 5]
    assert not [*Path("out").glob(".scales*")]


@pytest.mark.parametrize("damage", ["", '\n{"3": 4'])
def test_a_stopped_job_ends_with_the_scale_of_an_unbroken_one(cli, monkeypatch, damage):
    def stopping(self, frames):
        if len(Ruler.calls) == 3:
            raise KeyboardInterrupt
        return forward(self, frames)

    forward = Guessing.forward
    cli("flow", write_frames(PLACES), "--model Guessing --output whole")
    Ruler.calls.clear()
    with monkeypatch.context() as patch:
        patch.setattr(Guessing, "forward", stopping)
        assert cli.attempt("flow frames", DOUBTING).status == 130
    log = Path("out/.scales-0.jsonl")
    log.write_text(log.read_text() + damage)
    cli("flow frames", DOUBTING)
    assert contents("out") == contents("whole")


def test_a_longer_job_keeps_the_scales_of_finished_pairs_and_a_new_one_does_not(cli):
    cli("flow", write_frames(PLACES), DOUBTING, "--stop 3")
    cli("flow frames", DOUBTING)
    assert index()["max_flow"] == 5
    cli("flow frames --model Constant --model_u 30 --output out --overwrite")
    assert index()["max_flow"] == 30


def inference_image(cli, model):
    write_frames([(0, 0), (4, 0)])
    data = "--inference_dataset ImagesFromFolder --inference_dataset_root frames"
    cli(f"--inference --inference_visualize -nw 0 --model {model}", data)
    return read_frame(next(Path("work").rglob("*-vis.png")))


def test_inference_draws_tiny_motion_nearly_white(cli):
    assert inference_image(cli, "Constant --model_u 0.05").min() >= 245


def test_inference_gives_full_colour_to_the_longest_confident_vector(cli):
    assert inference_image(cli, "Guessing")[:, 10, 10].tolist() == [255, 0, 0]


def test_identical_frames_are_marked_and_have_zero_flow_with_any_model(cli):
    frames = write_frames([(0, 0), (0, 0), (2, 0)])
    cli("flow", frames, "--model Constant --model_u 3 --backward --confidence --output out")
    assert [pair["duplicate"] for pair in index()["pairs"]] == [True, False]
    assert motions() == motions("out/backward") == {"0.flo": (0, 0), "1.flo": (3, 0)}
    assert not np.load("out/confidence/0.npy").any()
    assert not FlowEstimator(model="Constant", model_u=3)(scene_image(), scene_image()).any()


def test_a_model_without_a_confidence_records_no_scales(cli):
    cli("flow", write_frames(PLACES), FLOW)
    assert index()["max_flow"] == 5 and "max_flow" not in index()["pairs"][0]
