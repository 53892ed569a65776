"""Choosing devices, and training on a GPU."""

import pytest
import torch

from runner import UserError
from runner.config.options import Options
from runner.runtime.devices import choose_devices
from runner.runtime.distributed import World
from sample_plugins import Pointwise
from support import QUICK, SYNTHETIC, logged, result, same_weights


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: None)


@pytest.mark.parametrize(
    ("options", "world", "gpus"),
    [
        ({}, World(), [0, 1, 2, 3]),
        ({"devices": (2, 0)}, World(), [2, 0]),
        ({"devices": "cpu"}, World(), []),
        ({"number_gpus": 2}, World(), [0, 1]),
        ({"number_gpus": 9}, World(), [0, 1, 2, 3]),
        ({"no_cuda": True}, World(), []),
        ({"devices": (1, 3)}, World(rank=3, size=4, local_rank=1, local_size=2), [3]),
    ],
)
def test_device_flags_choose_the_expected_gpus(four_gpus, options, world, gpus):
    assert choose_devices(Options(**options), world).gpus == gpus


def test_more_processes_than_gpus_are_refused(four_gpus):
    with pytest.raises(UserError, match="8 processes here, for 4 GPUs"):
        choose_devices(Options(), World(size=8, local_size=8))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--devices 0,99", "there is no GPU 99"),
        ("--devices gpu", "expected one of cpu, mps or"),
        ("--devices 0 --no_cuda", "exclude each other"),
        ("--fp16 --amp bf16", "exclude each other"),
    ],
)
def test_bad_device_and_precision_flags_are_refused(cli, flags, cause):
    assert cause in cli.refusal(QUICK, flags)


def test_cudnn_benchmark_is_on_unless_deterministic(cli):
    cli(QUICK, "--deterministic")
    assert not torch.backends.cudnn.benchmark and torch.are_deterministic_algorithms_enabled()
    cli(QUICK)
    assert torch.backends.cudnn.benchmark and not torch.are_deterministic_algorithms_enabled()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["", "--fp16", "--amp bf16"])
def test_a_gpu_run_trains_resumes_and_infers_like_a_cpu_one(cli, precision):
    flags = f"{QUICK} --optimizer_lr 1e-4 -nw 2"
    cli(flags, "--devices cpu --total_epochs 2 --save cpu")
    assert "GPU" in cli(flags, "--devices 0", precision).out
    cli("--resume --devices 0 --total_epochs 2")
    losses = [[row["L1"] for row in logged(folder, "training")] for folder in ("cpu", "work")]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
    cli("--inference --resume work --save_flow", precision)
    assert result("work/inference")["samples"] == 8


@pytest.mark.gpu
def test_a_deterministic_gpu_run_is_reproducible(cli, register):
    register("model", Pointwise)
    for folder in "ab":
        cli(f"--model Pointwise {SYNTHETIC} --total_epochs 2 --deterministic --save {folder}")
    assert same_weights(*(f"{folder}/Pointwise_checkpoint.pth.tar" for folder in "ab"))
