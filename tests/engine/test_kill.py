"""Resuming runs that were killed with SIGKILL."""

import os
import random
import signal
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from support import BEST, LATEST, QUICK, logged, same_weights, start, wait_for_steps

EPOCHS, STEPS = 8, 80
FLAGS = (
    f"{QUICK} --training_dataset_length 20 --training_dataset_size 24 32 --total_epochs {EPOCHS} "
    "--validation_frequency 1 --checkpoint_frequency 3 --scheduler WarmupCosine --callback EMA"
)


def steps_in(folder):
    events = EventAccumulator(folder, {"tensors": 0}).Reload()
    return {tag: [point.step for point in events.Tensors(tag)] for tag in events.Tags()["tensors"]}


@pytest.mark.parametrize("variant", ["-nw 0", pytest.param("-nw 2 --fp16", marks=pytest.mark.slow)])
def test_a_run_killed_at_random_moments_equals_an_uninterrupted_one(cli, variant):
    cli(FLAGS, variant, "--save whole")
    rng = random.Random(variant)
    command = f"{FLAGS} {variant}"
    for earliest in (1, 20, 40):
        process = start(command, start_new_session=True)
        wait_for_steps(process, earliest + rng.randrange(12))
        time.sleep(rng.uniform(0, 0.04))
        os.killpg(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
        command = f"--resume {variant}"
    cli(command)

    for name in (LATEST, BEST):
        assert same_weights(f"whole/{name}", f"work/{name}")
    rows_without_timing = [
        [row | {"load": 0, "samples_per_second": 0} for row in logged(folder)]
        for folder in ("whole", "work")
    ]
    assert rows_without_timing[0] == rows_without_timing[1]
    train, validation = steps_in("work/train"), steps_in("work/validation")
    assert train["average_batch_L1"] == list(range(1, STEPS + 1))
    assert validation["average_batch_EPE"] == list(range(10, STEPS + 1, 10))
    assert all(len(set(steps)) == len(steps) for steps in [*train.values(), *validation.values()])


def test_a_run_killed_before_its_first_checkpoint_starts_again(cli):
    cli(QUICK, "--seed random --save first")
    Path("work").mkdir()
    for name in ("config.yaml", "args.txt", "train"):
        Path("first", name).rename(Path("work", name))
    assert "starts from its beginning" in cli("--resume").out
    assert same_weights(f"first/{LATEST}", f"work/{LATEST}")


def test_the_same_command_with_resume_starts_and_continues_a_job(cli):
    cli(QUICK, "--save first")
    job = f"{QUICK} --weights first --seed random --start_epoch 2 --resume"
    cli(job, "--total_epochs 2")
    cli(job, "--total_epochs 3")
    assert [row["epoch"] for row in logged(phase="validation")] == [1, 2, 3]
    cli("--config work/config.yaml --save again")
    assert same_weights(f"again/{LATEST}", f"work/{LATEST}")
