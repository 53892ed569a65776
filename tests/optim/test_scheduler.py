"""Learning rate schedules, and how they resume."""

import math
from pathlib import Path

import pytest

from runner.components.lookup import names
from support import Constant, logged, make_sintel, same_weights, weights

REQUIRED_FLAGS = {
    "ConstantLR": "--scheduler_total_iters 3",
    "StepLR": "--scheduler_step_size 1",
    "MultiStepLR": "--scheduler_milestones 1 2",
    "ExponentialLR": "--scheduler_gamma 0.5",
    "CyclicLR": "--scheduler_base_lr 0.1 --scheduler_max_lr 1 --scheduler_step_size_up 3",
    "CosineAnnealingWarmRestarts": "--scheduler_T_0 2",
    "OneCycleLR": "--scheduler_max_lr 1",
    "ReduceLROnPlateau": "--scheduler_patience 0 --scheduler_threshold 0.9",
}
NEED_PYTHON_OBJECTS = ("LambdaLR", "MultiplicativeLR", "SequentialLR", "ChainedScheduler")
USABLE = [*REQUIRED_FLAGS, "LinearLR", "CosineAnnealingLR", "PolynomialLR"]
USABLE += ["WarmupCosine", "BiasWarmup", "Cyclical"]


@pytest.fixture
def flags(register):
    """Return flags for four epochs of two steps each."""
    register("model", Constant)
    root = make_sintel(scenes=[("a", 3)])
    return (
        f"--model Constant --optimizer_lr 1 --training_dataset_root {root} "
        "--crop_size 8 8 -b 1 -nw 0 --total_epochs 4 --validation_frequency 1"
    )


def rates(folder="work"):
    return [row["lr"] for row in logged(folder, "training")]


def test_these_tests_cover_every_scheduler():
    assert set(names("scheduler", None)) == {*USABLE, *NEED_PYTHON_OBJECTS}


@pytest.mark.parametrize("name", USABLE)
def test_a_scheduler_changes_the_rate_and_resumes_exactly(cli, flags, signal_at, name):
    flags += f" --scheduler {name} {REQUIRED_FLAGS.get(name, '')}"
    cli(flags, "--save whole")
    assert cli.attempt(flags, signal_at(step=5)).status == 143
    cli("--resume --callback none")
    assert rates() == rates("whole") and len(set(rates())) > 1
    assert same_weights(*(f"{folder}/Constant_checkpoint.pth.tar" for folder in ("whole", "work")))


@pytest.mark.parametrize("name", NEED_PYTHON_OBJECTS)
def test_a_scheduler_that_takes_code_asks_for_it(cli, flags, name):
    assert f"is required by --scheduler {name}" in cli.refusal(flags, "--scheduler", name)


def test_a_list_of_schedulers_runs_in_sequence(cli, flags):
    Path("run.yaml").write_text("""
        scheduler:
          class: SequentialLR
          milestones: [2]
          schedulers:
            - {class: ConstantLR, factor: 0.25, total_iters: 2}
            - {class: ExponentialLR, gamma: 0.5}
    """)
    cli(flags, "--config run.yaml --save work")
    assert rates()[::2] == [0.25, 0.25, 1, 0.5]


class TwoParts(Constant):
    """Its two parameters always have the same gradient."""

    def __init__(self):
        super().__init__()
        self.backbone = Constant()

    def forward(self, frames):
        return super().forward(frames) + self.backbone(frames)


@pytest.mark.parametrize("name", [*USABLE, "none"])
def test_lr_scale_holds_under_every_scheduler_and_resumes(cli, flags, register, signal_at, name):
    register("model", TwoParts)
    flags += f" --model TwoParts --optimizer SGD --scheduler {name} {REQUIRED_FLAGS.get(name, '')}"
    flags += " --lr_scale back*=0.1 --optimizer_weight_decay 1e-9 --no_bias_decay"
    cli(flags, "--save whole")
    trained = weights("whole/TwoParts_checkpoint.pth.tar")
    assert trained["backbone.flow"].tolist() == pytest.approx(
        (0.1 * trained["flow"]).tolist(), 1e-4
    )
    logged_rates = [row["lr/back*"] for row in logged("whole", "training")]
    assert logged_rates == pytest.approx([0.1 * rate for rate in rates("whole")])
    assert cli.attempt(flags, signal_at(step=5)).status == 143
    cli("--resume --callback none")
    assert same_weights(*(f"{folder}/TwoParts_checkpoint.pth.tar" for folder in ("whole", "work")))


def test_lr_scale_can_change_on_a_resume_and_must_match_something(cli, flags, register):
    register("model", TwoParts)
    flags += " --model TwoParts --optimizer SGD --optimizer_lr 0.1"
    assert "did you mean backbone?" in cli.refusal(flags, "--lr_scale backbon=0.1")
    assert "KEY=VALUE" in cli.refusal(flags, "--lr_scale 0.1")
    cli(flags, "--total_epochs 1")
    before = weights("work/TwoParts_checkpoint.pth.tar")
    before = {name: tensor.clone() for name, tensor in before.items()}
    cli("--resume --total_epochs 2 --lr_scale backbone=0")
    after = weights("work/TwoParts_checkpoint.pth.tar")
    assert after["backbone.flow"].equal(before["backbone.flow"])
    assert (after["flow"] - before["flow"]).tolist() == pytest.approx([0.1, 0.1])


def cosine(steps):
    return [(1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("ExponentialLR --scheduler_gamma 0.5", [2.0 ** -(step // 2) for step in range(8)]),
        ("ExponentialLR --scheduler_gamma 0.5 --schedule_unit step", [2.0**-s for s in range(8)]),
        ("CosineAnnealingLR", [rate for rate in cosine(4) for _ in range(2)]),
        ("WarmupCosine --scheduler_warmup 2", [0.5, 1, *cosine(6)]),
        ("WarmupCosine --scheduler_warmup 0.4 --total_steps 5", [0.5, 1, *cosine(3)]),
        (
            f"ReduceLROnPlateau {REQUIRED_FLAGS['ReduceLROnPlateau']}",
            [1, 1, 1, 1, 0.1, 0.1, 0.01, 0.01],
        ),
    ],
)
def test_schedulers_give_the_expected_rates(cli, flags, more, expected):
    cli(flags, "--scheduler", more)
    assert rates() == pytest.approx(expected)


@pytest.mark.parametrize("scheduler", ["WarmupCosine", "OneCycleLR --scheduler_max_lr 1"])
def test_an_extended_run_follows_the_longer_schedule(cli, flags, scheduler):
    cli(flags, "--scheduler", scheduler, "--total_epochs 6 --save long")
    cli(flags, "--scheduler", scheduler)
    cli("--resume --total_epochs 6")
    assert rates()[8:] == pytest.approx(rates("long")[8:])


def test_a_new_rate_rescales_the_schedule(cli, flags):
    cli(flags, "--scheduler ExponentialLR --scheduler_gamma 0.5 --total_epochs 2")
    cli("--resume --total_epochs 3 --optimizer_lr 0.1")
    assert rates()[4:] == pytest.approx([0.025] * 2)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("OneCycleLR", "--scheduler_max_lr is required"),
        ("OneCycleLR --scheduler_max_lr 1 --optimizer Adagrad", "must support momentum"),
        ("WarmupCosine --schedule_lr_frequency 5", "exclude each other"),
        ("ReduceLROnPlateau --skip_validation", "needs validation"),
        ("StepLR --scheduler_step_size 0", "--scheduler StepLR: "),
    ],
)
def test_bad_scheduler_flags_are_refused(cli, flags, more, cause):
    assert cause in cli.refusal(flags, "--scheduler", more)


@pytest.mark.parametrize("successor", ["none", "ReduceLROnPlateau"])
def test_a_finished_cosine_does_not_leave_the_next_schedule_at_zero(cli, flags, successor):
    cli(flags, "--scheduler WarmupCosine")
    cli("--resume --total_epochs 5 --scheduler", successor)
    assert rates()[8:] == [1, 1]


def test_changing_the_optimizer_keeps_the_decayed_rate(cli, flags):
    cli(flags, "--optimizer_lr 1e-3 --schedule_lr_frequency 4")
    cli("--resume --total_epochs 5 --optimizer AdamW")
    assert rates()[8:] == pytest.approx([1e-5] * 2)


def test_schedule_lr_frequency_divides_the_rate_down_to_a_minimum(cli, towards_3_4):
    cli(towards_3_4, "--total_epochs 4 --optimizer_lr 5e-5 --schedule_lr_frequency 2")
    rates = [row["lr"] for row in logged(phase="training")]
    assert rates == pytest.approx([5e-5, 5e-5, 5e-6, 5e-6, 1e-6, 1e-6, 1e-6, 1e-6])
