"""Running a model compiled, or on several GPUs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from runner import Batch, Task, load_predictor
from runner.model.model_and_loss import ModelAndLoss
from runner.model.parallel import ParallelModel
from runner.runtime.devices import Devices
from sample_plugins import Pointwise
from support import LATEST, QUICK, SYNTHETIC, logged, start, weights


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.heavy
def test_compile_runs_the_compiled_model_and_keeps_the_state_dict_keys(cli, register):
    register("model", Pointwise)
    flags = (
        f"--model Pointwise {SYNTHETIC} --crop_size 8 8 -nw 0 --total_epochs 1 --skip_validation"
    )
    cli(flags, "--save eager")
    cli(flags, "--compile")
    assert logged()[0]["L1"] != pytest.approx(logged("eager")[0]["L1"], abs=1e-3)
    assert list(weights("work/Pointwise_checkpoint.pth.tar")) == ["weight", "bias"]


def test_compile_mode_reaches_torch_and_needs_compile(cli, monkeypatch):
    modes = []
    monkeypatch.setattr(torch, "compile", lambda function: function)
    monkeypatch.setattr(nn.Module, "compile", lambda self, mode: modes.append(mode))
    cli(QUICK, "--compile --compile_mode reduce-overhead")
    screen = cli(QUICK, "--compile_mode max-autotune --save eager")
    assert modes == ["reduce-overhead"] and "no effect without --compile" in screen.err


@pytest.mark.parametrize("has_units", [False, True])
def test_amp_auto_and_the_warning_follow_the_cpu(cli, register, monkeypatch, has_units):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_units)
    register("model", Pointwise)
    predictor = load_predictor(model="Pointwise", amp="auto", devices="cpu")
    assert predictor.settings["amp"] == ("bf16" if has_units else None)
    flags = f"--model Pointwise {SYNTHETIC} --crop_size 8 8 -nw 0 --total_steps 1 --devices cpu"
    assert ("autocast to bf16" in cli(flags, "--amp auto").out) == has_units
    assert ("many times slower" in cli(flags, "--amp bf16 --save b").err) != has_units


def test_compile_without_a_compiler_is_refused_before_training():
    missing = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").absolute())}
    process = start(f"{QUICK} --compile --devices cpu", env=os.environ | missing)
    assert "--compile: it does not work here" in process.communicate()[1].splitlines()[-1]
    assert process.returncode == 2 and not Path("work/args.txt").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "half", "bf16", "fp16"])
def test_all_gpus_on_an_uneven_batch_agree_with_the_cpu(precision):
    model, devices = nn.Linear(4, 1), Devices(list(range(torch.cuda.device_count())))
    batch = Batch(torch.randn(7, 4), torch.randn(7, 1), {}, list(range(7)))
    expected = nn.L1Loss()(model(batch.inputs), batch.target).item()
    model_on_gpus = ParallelModel(
        ModelAndLoss(model, nn.L1Loss(), Task(), precision), devices, trains=True
    )
    losses, *_ = model_on_gpus.run(batch.to(devices.main))
    assert losses["L1Loss"].item() == pytest.approx(
        expected, rel=1e-3 if precision == "fp32" else 2e-2
    )


@pytest.mark.gpu(count=2)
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
