"""Saving checkpoints, and which of them a run keeps."""

import shutil
from pathlib import Path

import pytest
import torch

from support import flow_in, logged, result

LATEST = "Constant_checkpoint.pth.tar"


def checkpoint_names():
    return sorted(
        path.name[len("Constant_") : -len(".pth.tar")] for path in Path("work").glob("*.tar")
    )


@pytest.mark.parametrize(("keep", "epochs"), [("2", [3, 4]), ("all", [1, 2, 3, 4])])
def test_keep_checkpoints_keeps_the_last_epochs(cli, towards_3_4, keep, epochs):
    cli(
        towards_3_4,
        "--optimizer_lr 0.5 --total_epochs 4 --checkpoint_frequency 1 --keep_checkpoints",
        keep,
    )
    assert [name for name in checkpoint_names() if "epoch" in name] == [
        f"epoch-{epoch}" for epoch in epochs
    ]
    assert flow_in("Constant_epoch-3.pth.tar") == [1.5, 1.5]
    cli(towards_3_4, "--total_epochs 1")
    assert Path("work/previous/1/Constant_epoch-4.pth.tar").exists()


def test_no_checkpoints_saves_nothing(cli, towards_3_4, signal_at):
    cli(towards_3_4, "--total_epochs 1 --no_checkpoints")
    assert checkpoint_names() == [] and result()["best"]
    assert "nothing is saved" in cli.attempt(towards_3_4, "--no_checkpoints", signal_at(1)).err


def test_checkpoint_frequency_saves_in_mid_epoch(cli, register, towards_3_4):
    class Crash:
        def logged(self, record):
            assert record.step < 4, "crash"

    register("callback", Crash)
    with pytest.raises(AssertionError, match="crash"):
        cli(towards_3_4, "-b 1 --optimizer_lr 1 --checkpoint_frequency 3 --callback Crash")
    assert flow_in() == [1.5, 1.5]


def test_ema_weights_are_validated_and_saved_but_training_resumes_from_the_raw_ones(
    cli, towards_3_4
):
    cli(towards_3_4, "--optimizer_lr 1 --total_epochs 1 --callback EMA --callback_decay 0.1")
    assert flow_in() == pytest.approx([0.1 * 0.5 + 0.9 * 1] * 2)
    assert result()["metrics"]["L1"] == pytest.approx(3.5 - 0.95)
    cli("--resume --total_epochs 3 --validation_frequency 1")
    assert [row["L1"] for row in logged(phase="training")] == [3.5, 3, 2.5, 2, 1.5, 1]
    assert flow_in() == pytest.approx([3 - 0.055555] * 2, abs=1e-5)


def test_a_stripped_checkpoint_resumes_with_a_warning(cli, towards_3_4):
    cli(towards_3_4, "--total_epochs 1 --save first")
    checkpoint = torch.load("first/Constant_checkpoint.pth.tar", weights_only=True)
    del checkpoint["training"]
    torch.save(checkpoint, "small.pth")
    assert "holds no training state" in cli("--resume small.pth --total_epochs 2").err
    assert {row["epoch"] for row in logged(phase="training")} == {2}


@pytest.mark.parametrize(
    "command",
    [
        "--evaluate -nw 0 --weights work",
        "--inference -nw 0 --resume work --inference_dataset_root sintel",
        "export a.safetensors --overwrite --weights work",
    ],
)
def test_loading_an_untrained_best_checkpoint_warns(cli, towards_3_4, command):
    torch.save({"flow": torch.tensor([3.0, 3.9])}, "good.pth")
    training = cli(towards_3_4, "--weights good.pth --optimizer_lr 5 --total_steps 1")
    assert "no validation beat the starting weights" in training.err
    warning = cli(command).err
    assert "holds the weights that its run started from" in warning
    assert "name work/Constant_checkpoint.pth.tar" in warning
    assert "started from" not in cli(command.replace(" work", " work/" + LATEST)).err


def test_resuming_a_finished_run_repairs_stale_checkpoint_links(cli, towards_3_4):
    cli(
        towards_3_4,
        "--optimizer_lr 0.5 --total_epochs 2 --validation_frequency 1 --keep_checkpoints all",
    )
    # A kill right after the last save leaves these links at the previous epoch.
    for name in ("model_best", "train-checkpoint"):
        Path(f"work/Constant_{name}.pth.tar").unlink()
        shutil.copy("work/Constant_epoch-1.pth.tar", f"work/Constant_{name}.pth.tar")
    Path("work/Constant_epoch-2.pth.tar").unlink()
    cli("--resume")
    for name in ("model_best", "train-checkpoint", "epoch-2"):
        assert flow_in(f"Constant_{name}.pth.tar") == [1, 1]
    assert "up to date" not in cli("--resume").out


def test_non_finite_weights_are_not_saved(cli, towards_3_4):
    screen = cli.attempt(towards_3_4, "--total_epochs 1 --train_n_batches 1 --optimizer_lr inf")
    assert screen.status == 1 and "weights are not finite" in screen.err
    assert not list(Path("work").glob("*.tar"))
