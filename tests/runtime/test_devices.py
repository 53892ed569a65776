import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from runner import Batch, Task, UserError
from runner.config.options import Options
from runner.model.model_and_loss import ModelAndLoss
from runner.model.parallel import ParallelModel
from runner.runtime.devices import Devices, choose_devices
from runner.runtime.distributed import World
from support import LATEST, QUICK, SYNTHETIC, logged, result, same_weights, start, weights

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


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
def test_which_gpus_are_chosen(four_gpus, options, world, gpus):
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
def test_refusals(cli, flags, cause):
    assert cause in cli.refusal(QUICK, flags)


@pytest.mark.parametrize(("amp", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_autocast_covers_the_model_but_not_the_loss(amp, dtype):
    seen = []
    model, loss = nn.Linear(1, 1), nn.MSELoss()
    for module in (model, loss):
        module.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    module = ModelAndLoss(model, loss, Task(), amp)
    losses, *_ = module(torch.ones(1, 1), torch.full((1, 1), 300.0), {}, torch.empty(1))
    assert seen == [dtype, torch.float32] and losses["MSELoss"].isfinite().all()


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_amp_trains_close_to_fp32(cli, amp):
    cli(QUICK, "--save full --optimizer_lr 1e-4")
    cli(QUICK, "--optimizer_lr 1e-4 --amp", amp)
    losses = [[row["L1"] for row in logged(folder)] for folder in ("full", "work")]
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], rel=0.05)
    assert {tensor.dtype for tensor in weights(f"work/{LATEST}").values()} == {torch.float32}


def test_the_autotuner_is_on_unless_deterministic(cli):
    cli(QUICK, "--deterministic")
    assert not torch.backends.cudnn.benchmark and torch.are_deterministic_algorithms_enabled()
    cli(QUICK)
    assert torch.backends.cudnn.benchmark and not torch.are_deterministic_algorithms_enabled()


class Pointwise(nn.Conv2d):
    size_multiple = 1

    def __init__(self):
        super().__init__(6, 2, 1)

    def forward(self, frames):
        return super().forward(frames.flatten(1, 2) / 255) + torch.compiler.is_compiling()


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.heavy
def test_compile_runs_the_compiled_model_and_keeps_its_names(cli, register):
    register("model", Pointwise)
    flags = (
        f"--model Pointwise {SYNTHETIC} --crop_size 8 8 -nw 0 --total_epochs 1 --skip_validation"
    )
    cli(flags, "--save eager")
    cli(flags, "--compile")
    assert logged()[0]["L1"] != pytest.approx(logged("eager")[0]["L1"], abs=1e-3)
    assert list(weights("work/Pointwise_checkpoint.pth.tar")) == ["weight", "bias"]


def test_compile_without_a_compiler_is_refused_before_training():
    missing = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").absolute())}
    process = start(f"{QUICK} --compile --devices cpu", env=os.environ | missing)
    assert "--compile: it does not work here" in process.communicate()[1].splitlines()[-1]
    assert process.returncode == 2 and not Path("work/args.txt").exists()


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "half", "bf16", "fp16"])
def test_all_gpus_on_an_uneven_batch_agree_with_the_cpu(precision):
    model, devices = nn.Linear(4, 1), Devices(list(range(torch.cuda.device_count())))
    batch = Batch(torch.randn(7, 4), torch.randn(7, 1), {}, list(range(7)))
    expected = nn.L1Loss()(model(batch.inputs), batch.target).item()
    network = ParallelModel(
        ModelAndLoss(model, nn.L1Loss(), Task(), precision), devices, trains=True
    )
    losses, *_ = network.run(batch.to(devices.main))
    assert losses["L1Loss"].item() == pytest.approx(
        expected, rel=1e-3 if precision == "fp32" else 2e-2
    )


@needs_gpu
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


@needs_gpu
def test_a_deterministic_gpu_run_repeats(cli, register):
    register("model", Pointwise)
    for folder in "ab":
        cli(f"--model Pointwise {SYNTHETIC} --total_epochs 2 --deterministic --save {folder}")
    assert same_weights(*(f"{folder}/Pointwise_checkpoint.pth.tar" for folder in "ab"))


@needs_gpus
@pytest.mark.parametrize("precision", ["", "--fp16"])
def test_data_parallel_and_nccl_agree_with_one_gpu(cli, precision):
    flags = f"{QUICK} --training_dataset_length 12 --optimizer SGD --optimizer_lr 1e-4 {precision}"
    cli(flags, "--devices 0 -b 4 --save one")
    cli(flags, "--devices 0,1 -b 2 --save parallel")
    torchrun = "-m torch.distributed.run --master_addr 127.0.0.1 --nproc_per_node 2 -m runner"
    subprocess.run([sys.executable, *f"{torchrun} {flags} -b 2 --save ranks".split()], check=True)
    for other in ("parallel", "ranks"):
        torch.testing.assert_close(
            weights(f"one/{LATEST}"), weights(f"{other}/{LATEST}"), rtol=0, atol=1e-4
        )


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_gpus_talk_through_gloo_where_there_is_no_nccl(monkeypatch, has_nccl, backend):
    monkeypatch.setattr("torch.distributed.is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr("torch.distributed.new_group", lambda backend: backend)
    assert World().gpu_group == backend


def test_processes_that_cannot_connect_say_what_to_set(cli, monkeypatch):
    def refused(backend):
        raise RuntimeError("Gloo connectFullMesh failed with [pair.cc:152] Connection refused")

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr("torch.distributed.init_process_group", refused)
    refusal = cli.refusal(QUICK)
    assert "(Connection refused)" in refusal and "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in refusal
