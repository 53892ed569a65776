"""The training loop: validation, logging, limits, seeds and divergence."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from runner import Task
from runner_flow.task import FlowTask
from support import (
    BEST,
    LATEST,
    QUICK,
    SMALL,
    SYNTHETIC,
    Constant,
    flow_in,
    logged,
    result,
    same_weights,
    weights,
)


@pytest.mark.slow
def test_tinyflow_learns(cli):
    cli(
        "--model TinyFlow --model_levels 2 --loss MultiScale --loss_numScales 2 -b 4 -nw 0",
        "--crop_size 48 64 --total_epochs 1 --optimizer_lr 3e-3 --gradient_clip 1",
        "--schedule_lr_frequency 200 --schedule_lr_fraction 5",
        "--training_dataset SyntheticFlow --training_dataset_max_motion 10",
        "--validation_dataset SyntheticFlow --validation_dataset_max_motion 10",
        "--validation_dataset_length 16 --validation_dataset_size 64 96 --save trained",
    )
    cli(
        "--evaluate --model TinyFlow --model_levels 2 --validation_dataset SyntheticFlow",
        "--validation_dataset_max_motion 10 --validation_dataset_length 16",
        "--validation_dataset_size 64 96 --save untrained",
    )
    scores = result("trained")["metrics"]
    assert scores["EPE"] < 0.7 * min(scores["zero_flow_EPE"], result("untrained")["metrics"]["EPE"])


def test_validation_runs_at_its_frequency_and_after_the_last_epoch(cli):
    cli(QUICK, "--total_epochs 5 --validation_frequency 2 --train_n_batches 2")
    assert [(r["epoch"], r["step"]) for r in logged(phase="validation")] == [
        (2, 4),
        (4, 8),
        (5, 10),
    ]


def test_loaded_weights_are_validated_before_training(cli):
    cli(QUICK, "--save first")
    cli(QUICK, "--weights first")
    baseline, _ = logged(phase="validation")
    assert (baseline["epoch"], baseline["EPE"]) == (0, result("first")["metrics"]["EPE"])


def test_log_frequency_averages_the_steps_between(cli, towards_3_4):
    cli(towards_3_4, "--total_epochs 1 -b 1 --optimizer_lr 1 --log_frequency 3")
    rows = [(row["step"], row["L1"]) for row in logged(phase="training")]
    assert rows == [(3, (3.5 + 3 + 2.5) / 3), (4, 2)]


def test_weights_depend_on_the_seed_but_not_on_workers_or_validation(cli):
    cli(QUICK, "--total_epochs 2 --save a")
    cli(QUICK, "--total_epochs 2 --save b -nw 2 --validation_frequency 1")
    cli(QUICK, "--total_epochs 2 --save c --seed 2")
    assert same_weights(f"a/{LATEST}", f"b/{LATEST}")
    assert not same_weights(f"a/{LATEST}", f"c/{LATEST}")


@pytest.mark.parametrize("frequency", [1, 100])
def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_checkpoint(cli, register, frequency):
    class Diverging(nn.Module):
        calls = 0

        def forward(self, output, target):
            self.calls += self.training
            return (output - target).abs().mean() * (torch.nan if self.calls == 5 else 1)

    register("loss", Diverging)
    screen = cli.attempt(QUICK, f"--loss Diverging --total_epochs 3 --log_frequency {frequency}")
    assert screen.status == 1 and "not finite at step 5, on samples" in screen.err
    checkpoint = torch.load(f"work/{LATEST}", weights_only=True)
    assert checkpoint["epoch"] == 1
    assert all(tensor.isfinite().all() for tensor in checkpoint["state_dict"].values())


def test_a_bug_keeps_its_traceback(cli, register):
    class Buggy(Constant):
        def __init__(self):
            raise ValueError("a bug")

    register("model", Buggy)
    with pytest.raises(ValueError, match="a bug"):
        cli("--model Buggy", SYNTHETIC)


def test_skip_validation_and_skip_training_leave_out_their_phase(cli):
    cli(QUICK, "--skip_validation --save trained")
    assert not logged("trained", "validation") and not Path("trained", BEST).exists()
    cli(
        SMALL,
        "--skip_training --save scored --validation_dataset SyntheticFlow --validation_n_batches 1",
    )
    assert [row["phase"] for row in logged("scored")] == ["validation"]


def test_a_custom_task_trains_on_nested_lists_and_dicts(cli, register):
    class Plain(Task): ...

    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1, bias=False)

        def forward(self, inputs):
            return {"y": self.layer(sum(inputs["terms"]))}

    class Squared(nn.Module):
        def forward(self, output, target):
            return (output["y"] - target["y"]).square().mean()

    def points():
        xs = np.linspace(-0.5, 0.5, 8, dtype=np.float32)[:, None]
        return [({"terms": [x, x]}, {"y": 4 * x}) for x in xs]

    for kind, factory in {"task": Plain, "dataset": points, "model": Sum, "loss": Squared}.items():
        register(kind, factory)
    cli(
        "--task Plain --model Sum --loss Squared --optimizer SGD --optimizer_lr 1 -nw 0",
        "--training_dataset points --validation_dataset points --total_epochs 10",
    )
    assert weights("work/Sum_model_best.pth.tar")["layer.weight"].item() == pytest.approx(
        2, abs=1e-4
    )


def test_total_steps_ends_in_mid_epoch_and_can_be_raised(cli, towards_3_4):
    cli(towards_3_4, "--optimizer_lr 0.5 --total_steps 3")
    assert (result()["epoch"], result()["step"], flow_in()) == (2, 3, [0.75, 0.75])
    cli("--resume --total_steps 5")
    assert [row["epoch"] for row in logged(phase="training")] == [1, 1, 2, 2, 3]


def test_the_default_of_total_epochs_does_not_cut_total_steps_short(cli, towards_3_4):
    cli(towards_3_4, "--start_epoch 10000 --total_steps 4")
    assert result()["epoch"] == 10001


def test_a_random_seed_is_drawn_and_recorded(cli):
    for folder in "ab":
        cli(QUICK, "--seed random --save", folder)
    cli("--config a/config.yaml --save again")
    assert same_weights(f"a/{LATEST}", f"again/{LATEST}")
    assert not same_weights(f"a/{LATEST}", f"b/{LATEST}")


def test_a_non_finite_loss_names_the_files(cli, register, towards_3_4):
    screen = cli.attempt(towards_3_4, "--model_u inf -b 4")
    assert "3 (sintel/training/final/a/frame_0004.png)" in screen.err


def test_validation_steps_validate_within_an_epoch_and_leave_training_as_it_is(cli, signal_at):
    flags = f"{QUICK} --training_dataset_length 10 --total_epochs 2"
    cli(flags, "--save plain")
    screen = cli(flags, "--validation_steps 3 --save whole")
    assert [row["step"] for row in logged("whole", "validation")] == [3, 6, 9, 10]
    assert "Validation at epoch 2, step 6" in screen.out and screen.out.count("Epoch 1/2") == 1
    assert same_weights(f"plain/{LATEST}", f"whole/{LATEST}")
    assert cli.attempt(flags, "--validation_steps 3", signal_at(step=4)).status == 143
    cli("--resume --callback none")
    assert [row["EPE"] for row in logged(phase="validation")] == [
        row["EPE"] for row in logged("whole", "validation")
    ]


def test_a_task_keeps_its_own_flag_of_a_newer_core_flag_s_name(cli, register):
    class Mine(FlowTask):
        def __init__(self, validation_steps: int = 1, lr_scale: float = 2.0, **others):
            super().__init__(**others)
            given.append((validation_steps, lr_scale))

    given = []
    register("task", Mine)
    cli(QUICK, "--task Mine --lr_scale 0.5")
    assert given[0] == (1, 0.5) and len(logged(phase="validation")) == 1
