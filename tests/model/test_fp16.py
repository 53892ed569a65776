"""Training in half precision with an fp32 copy and loss scaling."""

import pytest
import torch
from torch import nn

from runner.model.fp16 import convert_to_half
from support import LATEST, QUICK, Constant, logged, make_sintel, result, same_weights, weights


def test_batch_norm_stays_in_fp32():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1))
    convert_to_half(model, buffers=True)
    assert model[0].weight.dtype == torch.float16
    assert model[1].weight.dtype == model[1].running_var.dtype == torch.float32


@pytest.fixture
def fp16_flags(register):
    """Return flags that train a constant flow in fp16, starting from u = 1."""
    register("model", Constant)
    return (
        f"--model Constant --model_u 1 --optimizer SGD --training_dataset_root {make_sintel()} "
        "--crop_size 8 8 -b 1 -nw 0 --total_epochs 1 --fp16"
    )


def test_updates_too_small_for_fp16_accumulate_in_the_fp32_copy(cli, fp16_flags):
    cli(fp16_flags, "--optimizer_lr 2e-5")
    flow = weights("work/Constant_checkpoint.pth.tar")["flow"]
    assert flow.dtype == torch.float32
    assert flow[0].item() == pytest.approx(1 + 3e-5, abs=1e-6)
    assert flow[0].half() == 1


def test_an_overflow_skips_the_step_and_the_schedule_and_lowers_the_scale(cli, fp16_flags):
    # A gradient of 0.5 overflows half precision at a scale of 2**17, and not at 2**16.
    screen = cli(fp16_flags, f"--optimizer_lr 1 --fp16_scale {2**17} --schedule_lr_frequency 1")
    assert "skipped a step, loss scale now 65536" in screen.out
    assert [row["lr"] for row in logged(phase="training")] == [1, 1, 0.1]
    checkpoint = torch.load("work/Constant_checkpoint.pth.tar", weights_only=True)
    assert checkpoint["state_dict"]["flow"][0].item() == pytest.approx(1.55)
    assert checkpoint["training"]["updater"]["scaler"]["scale"] == 2**16


def test_fp16_resumes_exactly_and_scores_like_fp32(cli):
    cli(QUICK, "--fp16 --total_epochs 2 --save whole")
    cli(QUICK, "--fp16")
    cli("--resume work --total_epochs 2")
    assert same_weights(f"whole/{LATEST}", f"work/{LATEST}")
    cli("--evaluate --resume", f"whole/{LATEST}")
    in_fp32 = result("work/evaluation")["metrics"]["EPE"]
    assert result()["metrics"]["EPE"] == pytest.approx(in_fp32, rel=1e-2)


def test_lbfgs_is_refused_with_fp16(cli):
    assert "LBFGS is not supported with fp16" in cli.refusal(QUICK, "--fp16 --optimizer LBFGS")
