"""A trial from the inside: one run in a process of its own, which tells the sweep how it goes."""

import atexit
import gc
import io
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from runner.callbacks.base import Callback, Pass
from runner.checkpoint.run_dir import TRIAL_MARK, checkpoint_in, holds_training_run
from runner.components.discovery import local_plugins_off
from runner.config.config import COMMAND_LINE, Layer
from runner.config.options import Options
from runner.config.resolve import resolve_options, upload_in
from runner.console import console, notice, warn
from runner.engine.run import run
from runner.errors import Interrupted, UserError, describe_fault
from runner.runtime.devices import allowed_gpus, usable_cores
from runner.storage.files import write_text
from runner.storage.locks import Lock
from runner.storage.remote import Remote

OUTPUT = "output.txt"
_FORMAT = 1


@dataclass(frozen=True)
class Job:
    """What the process is given.

    Args:
        token: The trial's, by which it knows its folder from one that another sweep has left.
        is_repeat: Whether an earlier attempt may have left something to go on from.
        asks: Whether to wait after each validation for word that it may go on.
        threads: For torch, if several trials share the cores.
    """

    layers: Sequence[Layer]
    folder: Path
    token: str
    is_repeat: bool
    asks: bool
    threads: int | None
    environment: Mapping[str, str]


def mark_in(folder: Path) -> dict[str, Any]:
    """The `token` of the trial whose run is in the folder, and whether that `has_finished`."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / TRIAL_MARK).read_bytes()))
    return {}


def mark_at(remote: Remote) -> dict[str, Any]:
    """The same for an upload, which is from before it finished."""
    with suppress(ValueError, TypeError):
        if TRIAL_MARK in remote.names():
            return dict(json.loads((remote / TRIAL_MARK).start(1000)))
    return {}


def carry_out(job: Job, sweep: Connection) -> None:
    """Run the trial, and report to the sweep.

    It sends ("scored", epoch, score) after each validation, ("warned", text) for each warning,
    and last a state with its cause.
    """
    reporter = _Reporter(job, sweep)
    try:
        _settle_in(job, reporter)
        _run(job, reporter)
        ending = "done", ""
    except (Interrupted, KeyboardInterrupt) as error:
        ending = "pruned" if reporter.is_pruned else "stopped", ""
        if not reporter.is_pruned:
            console.error(str(error) or "interrupted")
    except UserError as error:
        ending = "failed", str(error)
        console.error(str(error))
    except Exception as error:
        ending = "failed", describe_fault(error)
        traceback.print_exc()
    reporter.has_begun = True  # from here on a signal has nothing to stop
    with suppress(OSError):
        sweep.send(ending)
    _tidy_up()


class _Reporter(Callback):
    def __init__(self, job: Job, sweep: Connection) -> None:
        self._job, self._sweep = job, sweep
        self._pid = os.getpid()
        self.has_begun = self.is_pruned = False

    def pass_on_warning(self, text: str) -> None:
        if os.getpid() == self._pid:  # a data worker's message could get mixed up with ours
            with suppress(OSError):
                self._sweep.send(("warned", text))

    def pass_started(self, current: Pass) -> None:
        if not self.has_begun:  # and so the folder is this trial's
            self.has_begun = True
            _mark(self._job, has_finished=False)

    def scored(self, result: Mapping[str, Any]) -> None:
        score = result["metrics"].get(result["main"])
        if score is None or not result["step"]:  # the weights that all trials start from
            return
        with suppress(OSError, EOFError):  # the sweep is gone, and a signal is on its way
            self._sweep.send(("scored", result["epoch"], score))
            if self._job.asks and not self._sweep.recv():
                self.is_pruned = True
                notice("The sweep has given up on this trial")
                signal.raise_signal(signal.SIGTERM)

    def on_signal(self, number: int, frame: object) -> None:
        """While it trains the run has a handler of its own. After that it is nearly done."""
        if not self.has_begun:
            self.has_begun = True
            raise Interrupted("stopped before its first step")


def _settle_in(job: Job, reporter: _Reporter) -> None:
    """Be as a process that a shell has started."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, reporter.on_signal)
    console.on_warning = reporter.pass_on_warning
    os.environ.clear()
    os.environ.update(job.environment)
    multiprocessing.set_start_method(None, force=True)  # for the data workers
    if job.threads:
        torch.set_num_threads(job.threads)
    job.folder.mkdir(parents=True, exist_ok=True)
    with (job.folder / OUTPUT).open("ab") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()


def _stop_with_the_sweep() -> None:
    sweep = multiprocessing.parent_process()
    assert sweep
    sweep.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _run(job: Job, reporter: _Reporter) -> None:
    with Lock(job.folder / ".lock"):  # the trial of a sweep that was killed may still be saving
        mark = mark_in(job.folder)
    is_own = mark.get("token") == job.token
    if is_own and mark.get("has_finished"):
        return
    layers, options = list(job.layers), resolve_options(job.layers)
    if job.is_repeat and options.trains and _can_go_on(job, is_own):
        layers.append(Layer(COMMAND_LINE, {"resume": True}))
    with local_plugins_off(options.no_local_plugins):
        run(layers, [reporter])
    _mark(job, has_finished=True)


def _can_go_on(job: Job, is_own: bool) -> bool:
    if is_own and checkpoint_in(job.folder, best=False):
        return True
    # Another machine's attempt may be in the upload.
    url = upload_in(job.layers)
    if not url or (holds_training_run(job.folder) and not is_own):
        return False
    return mark_at(Remote(url, "upload")).get("token") == job.token


def _mark(job: Job, has_finished: bool) -> None:
    mark = {"format": _FORMAT, "token": job.token, "has_finished": has_finished}
    write_text(job.folder / TRIAL_MARK, json.dumps(mark) + "\n")


def _tidy_up() -> None:
    """A forked process skips what Python does at its end, which plugins may count on."""
    atexit._run_exitfuncs()
    for each in gc.get_objects():
        if issubclass(type(each), io.IOBase):
            with suppress(Exception):
                each.flush()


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
