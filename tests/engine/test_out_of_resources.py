"""Runs that lose a data worker, or run out of memory or shared memory."""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import get_worker_info

from runner_flow.datasets import SyntheticFlow
from runner_flow.models import TinyFlow
from support import LATEST, QUICK, same_weights, start, wait_for_steps, write_plugin

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")

LONGER = f"{QUICK} --training_dataset_length 16 --training_dataset_size 24 32"
TOO_MUCH = 2**60


@pytest.mark.parametrize("steps_that_fit", [0, 3])
def test_small_shared_memory_means_fewer_workers_and_the_same_weights(
    cli, monkeypatch, register, steps_that_fit
):
    class Filling:
        def logged(self, record):
            if record.step == steps_that_fit:
                Path("full").touch()

    register("callback", Filling)
    cli(LONGER, "--save whole")
    if not steps_that_fit:
        Path("full").touch()
    free = {True: 1000, False: 2**40}
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=free[Path("full").exists()])
    )
    screen = cli(LONGER, "-nw 1 --callback Filling")
    assert "/dev/shm is too small for training batches" in screen.err
    assert same_weights(f"whole/{LATEST}", f"work/{LATEST}")


@pytest.mark.parametrize(
    ("fail", "cause"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "a data worker was killed"),
        (lambda: torch.empty(TOO_MUCH, dtype=torch.uint8), "the CPU's memory ran out"),
    ],
)
def test_finished_steps_are_saved_when_a_worker_fails(cli, register, fail, cause):
    class Fragile(SyntheticFlow):
        calls = 0

        def __getitem__(self, index):
            self.calls += 1
            if get_worker_info() and self.calls > 12 and Path("fail").exists():
                fail()
            return super().__getitem__(index)

    register("dataset", Fragile)
    flags = LONGER.replace("--training_dataset SyntheticFlow", "--training_dataset Fragile")
    cli(flags, "--save whole")
    Path("fail").touch()
    refusal = cli.refusal(flags, "-nw 1")
    assert cause in refusal and "Saved at step" in refusal
    cli("--resume -nw 0")
    assert same_weights(f"whole/{LATEST}", f"work/{LATEST}")


def test_finished_steps_are_saved_when_memory_runs_out(cli, register):
    class Greedy(TinyFlow):
        calls = 0

        def forward(self, frames):
            self.calls += self.training
            if self.calls == 3 and Path("fail").exists():
                torch.empty(TOO_MUCH, dtype=torch.uint8)
            return super().forward(frames)

    register("model", Greedy)
    cli(LONGER, "--model Greedy --save whole")
    Path("fail").touch()
    refusal = cli.refusal(LONGER, "--model Greedy")
    assert "the CPU's memory ran out; lower --batch_size" in refusal and "at step 2" in refusal
    Path("fail").unlink()
    cli("--resume")
    assert same_weights("whole/Greedy_checkpoint.pth.tar", "work/Greedy_checkpoint.pth.tar")


def test_a_slow_step_saves_after_a_job_wide_sigterm():
    """The workers must survive the signal. Those of Python 3.14's fork server would not."""
    write_plugin(
        """
        import time
        from pathlib import Path

        from torch.utils.data import _utils, get_worker_info

        from runner_flow.datasets import SyntheticFlow

        _utils.MP_STATUS_CHECK_INTERVAL = 0.05  # seconds between checks for dead workers

        class Slow(SyntheticFlow):
            calls = 0

            def __getitem__(self, index):
                self.calls += 1
                while get_worker_info() and self.calls > 6 and not Path("go").exists():
                    time.sleep(0.01)
                return super().__getitem__(index)
        """
    )
    flags = LONGER.replace("--training_dataset SyntheticFlow", "--training_dataset Slow")
    process = start(f"{flags} -nw 1", start_new_session=True)
    try:
        wait_for_steps(process, 1)
        time.sleep(0.5)
        os.killpg(process.pid, signal.SIGTERM)
        time.sleep(0.5)
        Path("go").touch()
        _, stderr = process.communicate(timeout=120)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 143 and "Traceback" not in stderr, stderr
    assert Path("work", LATEST).exists()
