"""Trials from the outside: their processes, and the share of the machine that each gets."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from runner.config.options import Options
from runner.console import warn
from runner.errors import UserError
from runner.runtime.devices import allowed_gpus, usable_cores
from runner.sweeps.trial import Job, carry_out


@dataclass(frozen=True)
class Seat:
    """Room for one trial at a time. What it leaves open is as in any run."""

    gpus: tuple[int, ...] = ()
    threads: int | None = None


def seats_for(options: Options, parallel: int | None, gpus_each: int) -> list[Seat]:
    """One for each group of GPUs, or else one. More than that take the groups in turn."""
    gpus = [] if options.devices == "mps" else allowed_gpus(options)
    if gpus_each > max(len(gpus), 1):
        raise UserError(f"--trial_gpus {gpus_each}: there are {len(gpus)} to be had")
    starts = range(0, len(gpus) - gpus_each + 1, gpus_each)
    groups = [tuple(gpus[start : start + gpus_each]) for start in starts] or [()]
    count = parallel or len(groups)
    is_shared = count > 1 and "OMP_NUM_THREADS" not in os.environ
    threads = max(usable_cores() // count, 1) if is_shared else None
    return [Seat(groups[index % len(groups)], threads) for index in range(count)]


class TrialProcess:
    def __init__(self, job: Job) -> None:
        context = _context()
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=carry_out, args=(job, theirs))
        self._ending: tuple[str, str] | None = None
        self._process.start()
        theirs.close()

    @property
    def is_alive(self) -> bool:
        return bool(self._process.is_alive())

    def reports(self) -> Iterator[tuple[int, float]]:
        """The epochs and scores that have come in since the last call. Shows new warnings."""
        try:
            while not self._connection.closed and self._connection.poll():
                kind, *told = self._connection.recv()
                if kind == "scored":
                    yield told[0], told[1]
                elif kind == "warned":
                    warn(told[0])
                else:
                    self._ending = kind, told[0]
        except (EOFError, OSError):
            self._connection.close()

    def answer(self, may_go_on: bool) -> None:
        with suppress(OSError):
            self._connection.send(may_go_on)

    def ask_to_stop(self) -> None:
        self._process.terminate()  # at which a run saves

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def ending(self) -> tuple[str, str]:
        """Its state and the cause, once it is over and its reports have been read."""
        self._connection.close()
        if self._ending:
            return self._ending
        time.sleep(0.5)  # whatever is killing all processes may not have come to this one yet
        status = self._process.exitcode
        if status == -signal.SIGTERM:
            return "stopped", ""
        if status >= 0:
            return "failed", f"its process ended early, with status {status}"
        guess = ", perhaps for want of memory" * (status == -9)
        return "failed", f"its process was ended by signal {-status}{guess}"

    def _handles(self) -> list[Any]:
        return [self._process.sentinel, *[self._connection] * (not self._connection.closed)]


def wait_for_any(processes: Sequence[TrialProcess], seconds: float) -> None:
    wait([handle for process in processes for handle in process._handles()], seconds)


def _context() -> Any:
    if sys.platform != "linux":  # where libraries do not bear being forked
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["runner.sweeps.preload"])
    environment = dict(os.environ)
    os.environ["PYTHONSAFEPATH"] = "1"  # or a runner.py in the working directory would pass for us
    try:
        forkserver.ensure_running()
    finally:
        os.environ.pop("PYTHONSAFEPATH")
        os.environ.update(environment)
    return context
