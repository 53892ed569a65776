"""Resuming a run, with the same flags or with new ones."""

import os
import signal
from pathlib import Path

import pytest
import torch

from support import (
    LATEST,
    QUICK,
    SMALL,
    contents,
    logged,
    make_sintel,
    result,
    same_weights,
    start,
    wait_for_steps,
    write_flo,
)


def test_a_resumed_run_equals_an_uninterrupted_one(cli):
    flags = f"{QUICK} --schedule_lr_frequency 2 --schedule_lr_fraction 2"
    cli(flags, "--total_epochs 3 --save whole")
    cli(flags, "--save parts")
    screen = cli(f"--resume parts/{LATEST} --total_epochs 3")
    assert "--total_epochs was 1 and is now 3" in screen.out
    assert same_weights(f"whole/{LATEST}", f"parts/{LATEST}")
    assert [row["step"] for row in logged("parts", "training")] == list(range(1, 10))
    assert not Path("parts/previous").exists() and not Path("work").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_in_mid_epoch_and_the_run_resumes_exactly(cli, number):
    flags = f"{QUICK} --training_dataset_length 200"
    process = start(f"{flags} -nw 2", start_new_session=True)
    wait_for_steps(process, 2)
    os.killpg(process.pid, number)  # the workers get it too, as from a terminal or a scheduler
    (line,) = process.communicate(timeout=60)[1].splitlines()
    assert process.returncode == 128 + number and line.endswith("to go on: runner --resume work")
    assert len(logged()) < 100
    cli("--resume work")
    cli(flags, "--save whole")
    assert same_weights(f"whole/{LATEST}", f"work/{LATEST}")
    assert [row["step"] for row in logged(phase="training")] == list(range(1, 101))


def test_a_live_run_locks_its_folder_and_a_killed_one_does_not(cli):
    process = start(f"{QUICK} --total_epochs 100000 -nw 2")
    try:
        wait_for_steps(process, 5)
        assert "another run is using this folder" in cli.refusal(QUICK)
        assert "another run is using this folder" in cli.refusal("--evaluate")
    finally:
        process.kill()
        process.wait()
    epochs = logged()[-1]["epoch"] + 1
    cli(f"--resume work --total_epochs {epochs}")
    assert [row["step"] for row in logged(phase="training")] == list(range(1, 3 * epochs + 1))


def test_a_full_disk_is_reported_and_leaves_the_last_checkpoint_intact(cli):
    resource = pytest.importorskip("resource")
    cli(QUICK)
    before = Path("work", LATEST).read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        line = cli.refusal("--resume work --total_epochs 2 -nw 0")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write work/{LATEST}" in line
    assert Path("work", LATEST).read_bytes() == before and not list(Path("work").glob(".*.partial"))


def test_a_new_learning_rate_overrides_the_stored_one(cli):
    cli(QUICK)
    cli("--resume work --total_epochs 2 --optimizer_lr 0.002")
    cli("--resume work --total_epochs 3 --optimizer SGD --optimizer_lr 1e-5")
    assert [row["lr"] for row in logged(phase="training")] == [1e-3] * 3 + [0.002] * 3 + [1e-5] * 3


def test_a_finished_run_is_only_validated(cli):
    cli(QUICK)
    before = contents("work")
    assert "so it is only validated" in cli("--resume work").out
    assert before.items() <= contents("work").items()
    assert result("work/evaluation")["metrics"].items() >= result()["metrics"].items()


def test_a_run_resumes_from_another_working_directory(cli, monkeypatch):
    cli(SMALL, "--training_dataset_root", make_sintel())
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("--resume ../work --total_epochs 2")
    assert result("../work")["epoch"] == 2


def test_a_learning_rate_given_with_a_new_schedule_applies_from_the_resume(cli):
    cli(QUICK, "--schedule_lr_frequency 1")
    cli("--resume --total_epochs 2 --optimizer_lr 1e-3 --schedule_lr_frequency 0")
    assert logged(phase="training")[-1]["lr"] == 1e-3


def test_a_finished_run_without_validation_has_nothing_to_do(cli):
    cli(QUICK, "--skip_validation")
    before = contents("work")
    assert "has finished" in cli("--resume").out and contents("work") == before


def test_devices_are_restored_on_resume_unless_others_are_given(cli):
    cli(QUICK, "--devices cpu")
    assert "--devices cpu" in cli("--resume --total_epochs 2").out
    screen = cli("--resume --total_epochs 3 --no_cuda --accumulate 2")
    assert "--devices was cpu and is now None" in screen.out
    assert "the effective batch size was 2 and is now 4" in screen.err


def test_a_signal_at_the_start_of_an_epoch_repeats_no_validation(cli, register, towards_3_4):
    class AtEpoch2:
        def pass_started(self, current):
            if (current.phase, current.epoch) == ("training", 2):
                signal.raise_signal(signal.SIGTERM)

    register("callback", AtEpoch2)
    flags = "--validation_frequency 1 --early_stop 1 --total_epochs 3 --callback AtEpoch2"
    assert cli.attempt(towards_3_4, flags).status == 143
    cli("--resume --callback none")
    assert [row["epoch"] for row in logged(phase="validation")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("flags", "advice", "higher_limit"),
    [
        ("--total_epochs 1", "raise --total_epochs;", "--total_epochs 2"),
        ("--total_steps 1", "raise --total_steps;", "--total_steps 2"),
        (
            "--early_stop 1 --validation_frequency 1 --optimizer_lr 0",
            "--early_stop;",
            "--early_stop 2",
        ),
        ("--config 1.yaml --save work", "longer or more stages", "--config 2.yaml"),
    ],
)
def test_a_finished_run_names_the_limit_to_raise(cli, towards_3_4, flags, advice, higher_limit):
    for epochs in (1, 2):
        Path(f"{epochs}.yaml").write_text(f"stages: [epochs: {epochs}]")
    cli(towards_3_4, flags)
    step = result()["step"]
    assert advice in cli("--resume work").out
    assert "samples a second" in cli("--resume work --profile").out
    cli("--resume work", higher_limit)
    assert result()["step"] > step


def test_a_config_may_have_both_weights_and_resume(cli):
    cli(QUICK, "--save first")
    Path("job.yaml").write_text("weights: first\nresume: yes")
    for epochs in (1, 2):
        cli(QUICK, f"--config job.yaml --total_epochs {epochs}")
    assert [row["epoch"] for row in logged("work/job", "validation")] == [0, 1, 2]


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda: None, ""),
        (lambda: make_sintel(scenes=[("b", 3)]), "it had 4 samples and now has 6"),
        (
            lambda: write_flo("sintel/training/flow/a/frame_0001.flo", vector=(6, 8)),
            "samples differ",
        ),
    ],
)
def test_a_resume_on_changed_data_gets_a_warning(cli, towards_3_4, change, warning):
    cli(towards_3_4, "--total_epochs 1 --skip_validation")
    change()
    stderr = cli("--resume --total_epochs 2").err
    assert warning in stderr and ("training data has changed" in stderr) == bool(warning)


def test_a_run_resumes_under_a_torch_version_with_other_parameters(cli):
    cli(QUICK, "--optimizer SGD --scheduler StepLR --scheduler_step_size 1")
    stored = torch.load(f"work/{LATEST}", weights_only=True)
    for config in (stored["config"], stored["training"]["config"]):
        config |= {"scheduler_verbose": "deprecated", "optimizer_decoupled_weight_decay": False}
    torch.save(stored, "other.pth")
    cli("--resume other.pth --total_epochs 2 --save other")
    assert result("other")["epoch"] == 2

    stored["training"]["config"]["optimizer_decoupled_weight_decay"] = True  # not the default
    torch.save(stored, "other.pth")
    assert "decoupled_weight_decay" in cli.refusal("--resume other.pth --total_epochs 2")
