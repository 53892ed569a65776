"""Runs with several stages."""

import math
from pathlib import Path

import pytest
import torch
import yaml

from support import LATEST, logged, result, same_weights

BASE = """
model: {class: TinyFlow, levels: 2}
training_dataset: {class: SyntheticFlow, length: 4}
validation_dataset: {class: SyntheticFlow, length: 2, size: [16, 16]}
crop_size: [16, 16]
batch_size: 2
number_workers: 0
"""
THREE_STAGES = """
scheduler: {class: WarmupCosine, warmup: 0}
stages:
  - steps: 3
  - epochs: 1
    batch_size: 1
    crop_size: [8, 24]
    model_levels: 1
  - epochs: 1
    optimizer: {class: SGD, lr: 0.01}
    training_dataset_max_motion: 2
"""


def write_recipe(text):
    Path("recipe.yaml").write_text(BASE + text)
    return "--config recipe.yaml --save work"


def adam_steps():
    updater = torch.load(f"work/{LATEST}", weights_only=True)["training"]["updater"]
    return {int(state["step"]) for state in updater["optimizer"]["state"].values()}


def test_stages_apply_their_lengths_settings_and_schedules(cli):
    screen = cli(write_recipe(THREE_STAGES))
    rows = logged(phase="training")
    assert [row["epoch"] for row in rows] == [1, 1, 2] + [3] * 4 + [4] * 4
    # One schedule spans the first two stages; the third sets the optimizer, and has its own.
    first, second = ([(1 + math.cos(math.pi * s / n)) / 2 for s in range(n)] for n in (7, 4))
    expected = [1e-3 * factor for factor in first] + [1e-2 * factor for factor in second]
    assert [row["lr"] for row in rows] == pytest.approx(expected)
    assert [row["step"] for row in logged(phase="validation")] == [3, 7, 11]
    assert (
        "Stage 2 of 3\n  --batch_size was 2 and is now 1" in screen.out
        and "Epoch 1/4" in screen.out
    )


def test_stages_without_settings_equal_a_plain_run(cli):
    cli(write_recipe("callback: EMA\nstages: [{epochs: 1}, {epochs: 2}]"))
    cli("--config recipe.yaml --stages none --total_epochs 3 --save plain")
    assert same_weights(f"work/{LATEST}", f"plain/{LATEST}")


@pytest.mark.parametrize(
    ("overlay", "steps"),
    [("batch_size: 2", 4), ("scheduler: WarmupCosine", 4), ("optimizer_lr: 1e-3", 2)],
)
def test_the_optimizer_carries_over_unless_the_stage_sets_it(cli, overlay, steps):
    cli(write_recipe(f"stages: [{{epochs: 1}}, {{epochs: 1, {overlay}}}]"))
    assert adam_steps() == {steps}


@pytest.mark.parametrize("step", [2, 3, 5, 7, 9])
def test_a_run_with_stages_resumes_exactly(cli, signal_at, step):
    cli(write_recipe(THREE_STAGES), "--save whole")
    assert cli.attempt(write_recipe(THREE_STAGES), signal_at(step)).status == 143
    Path("recipe.yaml").unlink()
    cli("--resume work --callback none -nw 0")
    assert same_weights(f"whole/{LATEST}", f"work/{LATEST}")
    assert result() == result("whole")


def test_flags_override_stages_and_config_yaml_reproduces_the_run(cli):
    screen = cli(write_recipe(THREE_STAGES), "-b 4 --optimizer_lr 0.002")
    assert "Later settings win over this stage's batch_size" in screen.out
    assert [row["lr"] for row in logged(phase="training")][::4] == [0.002, 0.002]
    cli("--config work/config.yaml --save again")
    assert same_weights(f"again/{LATEST}", f"work/{LATEST}")
    stored = [
        yaml.safe_load(Path(folder, "config.yaml").read_text()) for folder in ("work", "again")
    ]
    assert stored[0] == stored[1]


def test_a_checkpoint_is_scored_with_the_settings_of_its_stage(cli):
    cli(write_recipe(THREE_STAGES))
    for flags in (f"--evaluate --resume work/{LATEST} -b 1", "--resume"):
        cli(flags)
        assert result("work/evaluation")["metrics"].items() >= result()["metrics"].items()


def test_stage_steps_cuts_each_stage(cli):
    cli(write_recipe(THREE_STAGES), "--stage_steps 1")
    assert result()["step"] == 3
    assert "has no stages" in cli.refusal("--stage_steps 1")


def test_total_steps_caps_the_stages(cli):
    cli(write_recipe(THREE_STAGES), "--total_steps 4")
    assert result()["step"] == 4


@pytest.mark.parametrize(
    ("stage", "cause"),
    [
        ("{batch_size: 1}", "recipe.yaml, stage 2: give its length as either"),
        ("{steps: 0}", "stage 2: steps: expected a whole number"),
        (
            "{steps: 1, batchsize: 1}",
            "stage 2: batchsize: no such flag; did you mean --batch_size?",
        ),
        ("{steps: 1, model: FlowNet2S}", "model holds for the whole run"),
        ("{steps: 1, training_dataset: {class: MpiSintel, root: gone}}", "gone does not exist"),
        ("{steps: 1, scheduler: StepLR}", "stage 2: --scheduler_step_size is required"),
        ("{steps: 1, freeze: nothing}", "stage 2: --freeze nothing"),
        ("text", "recipe.yaml: expected settings"),
    ],
)
def test_a_mistake_in_a_later_stage_is_found_before_training(cli, stage, cause):
    assert cause in cli.refusal(write_recipe(f"stages: [{{epochs: 1}}, {stage}]"))
    assert not Path("work/args.txt").exists()


def test_keep_checkpoints_counts_the_epochs_that_a_stage_cuts_short(cli):
    cli(write_recipe("stages: [steps: 3, steps: 3, steps: 1]"), "--keep_checkpoints 2")
    kept = sorted(path.name for path in Path("work").glob("*_epoch-*"))
    assert kept == [f"TinyFlow_epoch-{epoch}.pth.tar" for epoch in (4, 5)]


def test_a_stage_whose_rate_is_overridden_still_restarts_the_schedule(cli):
    stages = "stages: [epochs: 1, {epochs: 1, optimizer_lr: 1}]"
    cli(write_recipe(f"scheduler: WarmupCosine\n{stages}"), "--optimizer_lr 0.002")
    cli("--config work/config.yaml --save again")
    for folder in ("work", "again"):
        assert [row["lr"] for row in logged(folder, "training")] == [0.002, 0.001] * 2
