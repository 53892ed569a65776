from pathlib import Path

import numpy as np
import pytest

from runner import UserError
from runner_flow.datasets import FlyingChairs, Kitti2015, Middlebury, MpiSintelFinal, SyntheticFlow
from runner_flow.formats import write_flow, write_image
from runner_flow.label_check import check_labels
from runner_flow.task import FlowTask

SCENES = SyntheticFlow(3, (96, 128), max_motion=8, slot="validation_dataset")
CHECK = "check --dataset FlowPairs --dataset_root pairs.csv --crop_size 32 32 --dataset_flips 1 1"


def write_pairs(mistake):
    for number in range(len(SCENES)):
        frames, flow = SCENES[number]
        for name, frame in zip("ab", frames.byte().permute(1, 2, 3, 0).numpy(), strict=True):
            write_image(f"{number}{name}.png", frame)
        write_flow(f"{number}.flo", mistake(flow.numpy()))
    Path("pairs.csv").write_text("".join(f"{n}a.png,{n}b.png,{n}.flo\n" for n in range(3)))


def test_correct_labels_pass(cli):
    write_pairs(lambda flow: np.where(np.indices(flow.shape)[2] % 3, np.nan, flow))
    assert "ok       labels: warping by them leaves" in cli(CHECK).out


@pytest.mark.parametrize(
    ("mistake", "correction"),
    [
        (lambda flow: -flow, "fit better negated:"),
        (lambda flow: flow[::-1], "fit better with u and v swapped"),
        (lambda flow: flow[:, ::-1], "fit better turned upside down:"),
        (lambda flow: flow * [[[1]], [[-1]]], "fit better with v negated"),
        (lambda flow: flow / 20, "multiplied by 20"),
        (lambda flow: flow * 2, "divided by 2:"),
        (lambda flow: flow / [[[128]], [[96]]], "by the frame's width and height"),
        (lambda flow: flow * 0 + 17, "they explain nothing"),
    ],
)
def test_a_mistake_is_named(cli, mistake, correction):
    write_pairs(mistake)
    screen = cli.attempt(CHECK)
    assert screen.status == 1 and correction in screen.out


def test_frames_without_labels_or_motion_are_not_judged():
    frames, flow = SCENES[0]
    assert check_labels([frames], FlowTask()) is None
    assert check_labels([(frames[:, [0, 0]], flow * 0)], FlowTask()) is None


def test_real_labels_pass_and_negated_ones_do_not(shared):
    root = shared / "data/flow"
    real = [
        MpiSintelFinal(root / "MPI-Sintel")[1],
        Kitti2015(root / "KITTI2015")[0],
        Middlebury(root / "Middlebury")[3],
        FlyingChairs(root / "FlyingChairs")[0],
    ]
    assert "in 4 pairs" in check_labels(real, FlowTask())
    with pytest.raises(UserError, match="in 4 of 4 pairs tried, the labels fit better negated"):
        check_labels([(frames, -flow) for frames, flow in real], FlowTask())
