"""`runner compare` on two evaluations of one set."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from runner.comparison import bootstrap
from runner.comparison.paired import Gap
from support import Constant, make_sintel, write_truth

SINTEL = "--evaluate --validation_dataset MpiSintelClean --validation_dataset_root sintel -nw 0"
SINTEL += " --model Constant --worst_pairs 0"


def lines(screen):
    return [" ".join(line.split()) for line in screen.out.splitlines()]


@pytest.fixture
def evaluated(cli, register):
    """Evaluate no motion as `a`, and u = 3 as `b`. Eleven pairs move by 3, and one by -4."""
    register("model", Constant)
    root = make_sintel(scenes=[("cave", 13)], size=(8, 8))
    for number in range(1, 13):
        vector = (-4 if number == 5 else 3, 0)
        write_truth(root / f"flow/cave/frame_{number:04d}.flo", (8, 8), vector)
    cli(SINTEL, "--save a")
    cli(SINTEL, "--save b --model_u 3")


def test_the_gap_its_interval_and_the_samples_that_changed_most(cli, evaluated):
    shown = lines(cli("compare a b --scores EPE Fl zero_flow_EPE"))
    # Each pair gains 3 or loses 3, and a draw holds the loser up to 3 times in 98.6 % of cases.
    assert "EPE 3.0833 0.5833 -2.5 -3 to -1.5 b is better" in shown
    assert "Fl 8.3333 8.3333 0 0 to 0 no difference" in shown
    assert shown[shown.index("b lost most, by EPE, on") + 1] == "cave/frame_0005.png: 4 to 7"
    assert shown[-1] == "They are drawn side by side in compare-samples.png"
    assert not Path("compare.png").exists() and Image.open("compare-samples.png").width > 1000
    assert "EPE 0.5833 3.0833 +2.5 +1.5 to +3 b is better" in lines(cli("compare b a --plot none"))


def test_a_model_against_itself_gives_zero(cli, evaluated):
    cli(SINTEL, "--save same -b 5")
    shown = lines(cli("compare a same"))
    assert "EPE 3.0833 3.0833 0 0 to 0 no difference" in shown
    assert not [line for line in shown if "most" in line] and not [*Path().glob("*.png")]


def test_other_samples_are_not_paired(cli, evaluated):
    cli(SINTEL, "--save fewer --validation_n_batches 1")
    out = cli("compare a fewer").out
    assert "fewer has no evaluation of the samples in a/validation-report" in out
    assert "interval" not in out


def test_weights_that_have_changed_are_not_drawn(cli, evaluated):
    torch.save(Constant(1.0, 1.0).state_dict(), "weights.pth")
    cli(SINTEL, "--save c --weights weights.pth")
    torch.save(Constant(2.0, 2.0).state_dict(), "weights.pth")
    screen = cli("compare a c")
    assert "the weights of c have changed" in screen.err and "95 % interval" in screen.out
    shutil.rmtree("sintel")
    assert "the samples are not drawn" in cli("compare a b").err


def test_a_training_run_s_evaluation_counts_until_it_trains_on(cli, evaluated):
    data = "--validation_dataset MpiSintelClean --validation_dataset_root sintel"
    cli(
        "--model Constant --training_dataset_root sintel --crop_size 8 8 -nw 0",
        data,
        "--total_steps 1",
    )
    cli("--evaluate --resume work --worst_pairs 0 -nw 0")
    assert "95 % interval" in cli("compare a work --plot none").out
    cli("--resume work --total_steps 2")
    screen = cli("compare a work --plot none")
    assert "work/evaluation is not of that run's best or latest weights" in screen.err
    assert "95 % interval" not in screen.out


def test_data_that_has_changed_is_pointed_out(cli, evaluated):
    write_truth("sintel/training/flow/cave/frame_0001.flo", (8, 8), (1, 1))
    cli(SINTEL, "--save changed")
    assert "their first samples differ" in cli("compare a changed --plot none").err


def test_someone_else_s_image_is_not_overwritten(cli, evaluated):
    Image.new("RGB", (2, 2)).save("compare-samples.png")
    assert "some other image" in cli("compare a b").err
    assert Image.open("compare-samples.png").size == (2, 2)


def test_a_score_that_is_no_mean_says_so(cli, register):
    class Shift(nn.Module):
        def __init__(self, by: float = 0):
            super().__init__()
            self.by = by

        def forward(self, inputs):
            return inputs + self.by

    class Largest:
        higher_is_better, value = False, 0

        def update(self, prediction, target):
            self.value = max(self.value, float((prediction - target).max()))

        def compute(self):
            return self.value

    register("model", Shift)
    register("metric", Largest)
    register("dataset", type("Rows", (list,), {"__init__": lambda self: self.extend(ROWS)}))
    flags = "--evaluate --task generic --model Shift --loss L1Loss --validation_dataset Rows -nw 0"
    for name, shift in (("a", 0), ("b", 1)):
        cli(flags, f"--metrics MAE Largest --model_by {shift} --save {name}")
    shown = lines(cli("compare a b"))
    assert "MAE 2.0000 3.0000 +1 +1 to +1 a is better, on too few samples to be sure" in shown
    assert any(re.match(r"Largest 4.0000 5.0000 \+1 - cannot be tested", line) for line in shown)


ROWS = [(torch.tensor([float(n)]), torch.zeros(1)) for n in range(5)]


def test_the_interval_matches_the_normal_one_on_many_samples():
    values = np.random.default_rng(1).normal(2, 3, 1000)
    mean = bootstrap.weighted_mean(values, np.ones(1000))
    interval = bootstrap.percentile_interval(np.hstack([*map(mean, bootstrap.resamples(1000))]))
    margin = 1.96 * values.std() / 1000**0.5
    assert interval.low == pytest.approx(values.mean() - margin, abs=0.1 * margin)
    assert interval.high == pytest.approx(values.mean() + margin, abs=0.1 * margin)


@pytest.mark.parametrize(
    ("ends", "direction", "verdict"),
    [
        ((-1, 2), True, "may be chance"),
        ((1, 2), True, "b is better"),
        ((-2, -1), None, "a is higher"),
    ],
)
def test_verdicts(ends, direction, verdict):
    assert Gap("x", 0, 1, bootstrap.Interval(*ends), direction).verdict("ab", 50) == verdict
