"""Distributed runs, mostly on two gloo ranks under torchrun."""

import csv
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.run import get_args_parser

from runner.config.options import ALIASES
from runner.config.resolve import resolve
from runner.runtime.distributed import World
from support import (
    LATEST,
    QUICK,
    SMALL,
    launch,
    logged,
    make_sintel,
    on_two_ranks,
    result,
    same_weights,
    wait_for_steps,
    weights,
)

SGD = f"{QUICK} --training_dataset_length 12 --total_epochs 2 --optimizer SGD --optimizer_lr 1e-3"
SGD += " --optimizer_momentum 0.9 --gradient_clip 20 --devices cpu"
PLUGIN = """
import runner
from torch import nn

class Awkward(nn.Module):
    size_multiple = 1

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(6, 4, 1), nn.BatchNorm2d(4), nn.Dropout())
        self.head = nn.Conv2d(4, 2, 1)
        self.unused = nn.Linear(1, 1)

    def forward(self, frames):
        return self.head(self.body(frames.flatten(1, 2) / 255))

runner.register(Awkward, kind="model")
"""


def assert_close_weights(first, second):
    first, second = weights(f"{first}/{LATEST}"), weights(f"{second}/{LATEST}")
    torch.testing.assert_close(first, second, rtol=0, atol=1e-5)


def test_ranks_and_accumulation_equal_one_larger_batch(cli):
    cli(SGD, "-b 4 --save one")
    cli(SGD, "-b 2 --accumulate 2 --save accumulated")
    out = on_two_ranks(f"{SGD} -b 2 --save ranks")
    assert out.count("Results are in") == 1 and "Effective batch size 4 on 2 processes" in out
    for other in ("accumulated", "ranks"):
        assert_close_weights("one", other)
        losses = [[row["L1"] for row in logged(folder)] for folder in ("one", other)]
        assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    cli(SGD, "-b 2 --save smaller")
    with pytest.raises(AssertionError):  # the tolerance can tell runs apart
        assert_close_weights("one", "smaller")


COUNTING = """
import runner
import torch.distributed as dist

calls = []
for name in ("all_reduce", "all_gather", "all_gather_object", "broadcast", "barrier"):
    def counted(*args, name=name, original=getattr(dist, name), **kwargs):
        calls.append(name)
        return original(*args, **kwargs)
    setattr(dist, name, counted)

@runner.register(kind="callback")
class Counter:
    def run_started(self, run):
        self.run = run

    def batch_finished(self, step, batches, predictions):
        runner.log("rank", self.run.rank)
        if step == 3 and self.run.is_main_process:
            print("collectives:", *calls)
        calls.clear()
"""


@pytest.mark.slow
def test_a_logged_step_takes_three_small_collectives(cli):
    Path("counting.py").write_text(COUNTING)
    flags = f"{SGD} -b 2 --total_epochs 1 --skip_validation"
    out = on_two_ranks(
        f"{flags} --plugin counting.py --callback Counter --no_find_unused_parameters"
    )
    assert "collectives: all_gather all_gather all_reduce\n" in out
    assert [row["rank"] for row in logged()] == [0.5] * 3
    cli(flags, "-b 4 --save one")
    assert_close_weights("one", "work")


@pytest.mark.slow
def test_unused_parameters_are_an_error_if_they_are_not_searched_for():
    Path("awkward_plugin.py").write_text(PLUGIN)
    flags = f"{SGD} --plugin awkward_plugin.py --model Awkward -b 2 --no_find_unused_parameters"
    process = launch(flags.replace("--model_levels 2", ""))
    assert "some parameters got no gradient" in process.communicate(timeout=180)[1]


@pytest.mark.slow
def test_fp16_gradients_are_all_reduced_when_accumulated_over_uneven_ranks(cli):
    flags = f"{SGD} --fp16 --fp16_scale 8 --training_dataset_length 3 --total_epochs 1 -b 1"
    cli(flags, "--accumulate 4 --save one")
    on_two_ranks(f"{flags} --accumulate 2 --save ranks --validation_dataset_length 1")
    assert_close_weights("one", "ranks")
    assert result("ranks")["samples"] == 1  # the second rank had none


def test_an_uneven_split_scores_and_writes_each_sample_once(cli):
    root = make_sintel(scenes=[("a", 8)])
    flags = f"--model TinyFlow -nw 0 --validation_dataset_root {root} --skip_training"
    flags += " --render_validation -b 3 --inference_batch_size 3 --devices cpu"
    cli(flags, "--save one")
    on_two_ranks(f"{flags} --save ranks")
    assert result("ranks")["samples"] == 7
    assert result("ranks")["metrics"] == pytest.approx(result("one")["metrics"], rel=1e-6)
    one, ranks = (sorted(Path(run, "validation-report").iterdir()) for run in ("one", "ranks"))
    assert [path.name for path in ranks] == [path.name for path in one] and len(ranks) == 8
    assert [len(table.read_text().splitlines()) for table in ranks[:2]] == [1 + 7] * 2
    fields = Path("ranks/inference/run.epoch-0-flow-field")
    names = [f"{index:06d}.flo" for index in range(7)]
    assert sorted(path.name for path in fields.glob("*.flo")) == names
    with (fields / "index.csv").open() as index:
        assert [row["file"] for row in csv.DictReader(index)] == names


@pytest.mark.slow
def test_a_stopped_run_resumes_exactly_through_a_stage_that_unfreezes(cli):
    Path("awkward_plugin.py").write_text(PLUGIN)
    Path("stages.yaml").write_text("stages: [{steps: 200, freeze: head}, {steps: 5, freeze: none}]")
    flags = f"{QUICK} --plugin awkward_plugin.py --model Awkward --config stages.yaml"
    flags = (
        flags.replace("--model_levels 2", "")
        + " --total_epochs 10000 --training_dataset_length 400"
    )
    on_two_ranks(f"{flags} --save whole")
    process = launch(f"{flags} --save work")
    wait_for_steps(process, 2)
    process.send_signal(signal.SIGTERM)
    err = process.communicate(timeout=60)[1]
    assert err.count("to go on: torchrun --nproc_per_node 2 -m runner --resume work --plugin") == 1
    assert len(logged()) < 200
    on_two_ranks("--resume work --plugin awkward_plugin.py -nw 0")
    name = "Awkward_checkpoint.pth.tar"
    assert same_weights(f"whole/{name}", f"work/{name}")
    # BatchNorm's statistics differ by rank; the score must be that of the saved ones.
    on_two_ranks("--evaluate --plugin awkward_plugin.py -nw 0 -b 1 --resume work/" + name)
    trained, evaluated = result()["metrics"], result("work/evaluation")["metrics"]
    assert {name: evaluated[name] for name in trained} == pytest.approx(trained, rel=1e-6)


def test_a_bad_file_on_one_rank_ends_both_with_its_cause():
    root = make_sintel(scenes=[("a", 5)])
    last = root / "final/a/frame_0005.png"
    last.write_bytes(last.read_bytes()[:200])
    process = launch(f"{SMALL} -b 1 --training_dataset_root {root}")
    err = process.communicate(timeout=120)[1]
    assert process.returncode and f"{last}: the image is damaged" in err
    assert "runner/engine" not in err


def test_torchrun_passes_every_flag_on():
    flags = [*(f"--{flag}" for flag in resolve([]).settings), *ALIASES]
    assert get_args_parser().parse_args(["-m", "runner", *flags]).training_script_args == flags


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads threads' names in /proc")
@pytest.mark.skipif(Path(sys.prefix, "conda-meta").exists(), reason="conda's gloo names no threads")
@pytest.mark.slow
def test_no_gloo_thread_outlives_the_run():
    Path("watch.py").write_text(
        "import atexit, pathlib\n"
        "names = lambda: [p.read_text() for p in pathlib.Path('/proc/self/task').glob('*/comm')]\n"
        "count = lambda when: print(when + ' ' + str(sum('gloo' in n for n in names())))\n"
        "count('during')\n"
        "atexit.register(count, 'after')\n"
    )
    out = on_two_ranks(f"{QUICK} --plugin watch.py")
    assert "during 0" not in out and out.count("after 0") == 2


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_the_gpu_backend_falls_back_to_gloo_without_nccl(monkeypatch, has_nccl, backend):
    monkeypatch.setattr("torch.distributed.is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr("torch.distributed.new_group", lambda backend: backend)
    assert World().gpu_group == backend


def test_processes_that_cannot_connect_say_what_to_set(cli, monkeypatch):
    def refused(backend, timeout):
        raise RuntimeError("Gloo connectFullMesh failed with [pair.cc:152] Connection refused")

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr("torch.distributed.init_process_group", refused)
    refusal = cli.refusal(QUICK)
    assert "(Connection refused)" in refusal and "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in refusal
