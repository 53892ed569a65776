"""Running each trial in its own process, which talks to the sweep through a pipe.

The trial sends ("scored", epoch, score) after each validation, ("warned", text) for each warning,
and last (state, cause). With --prune it waits after each score to hear whether it may continue.
"""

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
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from runner.callbacks.base import Callback, Pass
from runner.checkpoint.run_dir import TRIAL_MARK, find_checkpoint, holds_training_run
from runner.components.discovery import local_plugins_off
from runner.config.config import COMMAND_LINE, Layer
from runner.config.options import Options
from runner.config.resolve import resolve_options, upload_in
from runner.console import console, notice, warn
from runner.engine.run import run
from runner.errors import Interrupted, UserError, describe_exception
from runner.runtime.devices import allowed_gpus, usable_cores
from runner.storage.files import write_text
from runner.storage.locks import Lock
from runner.storage.remote import Remote

OUTPUT = "output.txt"
_MARK_FORMAT = 1


def assign_gpus(options: Options, parallel: int | None, per_trial: int) -> list[tuple[int, ...]]:
    """Return the GPU indices for each parallel trial. With too few GPUs, trials share them."""
    gpus = [] if options.devices == "mps" else allowed_gpus(options)
    if per_trial > max(len(gpus), 1):
        raise UserError(f"--trial_gpus {per_trial}: only {len(gpus)} are available")
    starts = range(0, len(gpus) - per_trial + 1, per_trial)
    groups = [tuple(gpus[start : start + per_trial]) for start in starts] or [()]
    return [groups[index % len(groups)] for index in range(parallel or len(groups))]


def read_mark(folder: Path) -> dict[str, Any]:
    """Read a folder's trial.json: `token` (the trial's unique id) and `has_finished`, or {}."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / TRIAL_MARK).read_bytes()))
    return {}


def read_remote_token(remote: Remote) -> str | None:
    """Return the token (unique id) of the trial uploaded to `remote`, or None if there is none."""
    with suppress(ValueError, TypeError):
        if TRIAL_MARK in remote.names():
            return dict(json.loads((remote / TRIAL_MARK).read_head(1000))).get("token")
    return None


@dataclass(frozen=True)
class Job:
    layers: Sequence[Layer]
    folder: Path
    token: str  # the trial's unique id, to detect a folder left by another sweep
    is_retry: bool  # an earlier attempt may have left a checkpoint
    may_be_pruned: bool
    parallel: int  # how many trials share the CPU's cores
    sweep: str  # the sweep's unique name, under which trackers group its trials
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))


class TrialProcess:
    """Starts a trial in a new process, and lets the sweep exchange messages with it."""

    def __init__(self, job: Job) -> None:
        context = _multiprocessing_context()
        self._connection, child_end = context.Pipe()
        self.process = context.Process(target=_trial_main, args=(job, child_end))
        self._ending: tuple[Any, str] | None = None
        self.process.start()
        child_end.close()

    def receive_scores(self) -> Iterator[tuple[int, float]]:
        """Yield the (epoch, score) pairs that arrived since the last call, and show warnings."""
        try:
            while not self._connection.closed and self._connection.poll():
                match self._connection.recv():
                    case "scored", epoch, score:
                        yield epoch, score
                    case "warned", text:
                        warn(text)
                    case ending:
                        self._ending = ending
        except (EOFError, OSError):
            self._connection.close()

    def reply(self, may_continue: bool) -> None:
        with suppress(OSError):
            self._connection.send(may_continue)

    def final_state(self) -> tuple[Any, str]:
        """Return the trial's (state, cause). Call it after the exit and `receive_scores`."""
        self._connection.close()
        if self._ending:
            return self._ending
        time.sleep(0.5)  # if all processes are being killed, let the signal reach the sweep too
        status = self.process.exitcode
        if status == -signal.SIGTERM:
            return "stopped", ""
        if status >= 0:
            return "failed", f"its process ended early, with status {status}"
        guess = ", perhaps because memory ran out" if status == -9 else ""
        return "failed", f"its process was ended by signal {-status}{guess}"

    @staticmethod
    def wait_for_any(trials: Iterable["TrialProcess"]) -> None:
        """Wait up to a second for one of the trials to send a message or to exit."""
        handles = [(trial.process.sentinel, trial._connection) for trial in trials]
        wait([s for s, _ in handles] + [pipe for _, pipe in handles if not pipe.closed], 1)


def _multiprocessing_context() -> Any:
    if sys.platform != "linux":  # elsewhere, forking breaks system libraries
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["runner.sweeps.preload"])
    environment = dict(os.environ)
    os.environ["PYTHONSAFEPATH"] = "1"  # a runner.py in the working directory must not be imported
    try:
        forkserver.ensure_running()
    finally:
        os.environ.pop("PYTHONSAFEPATH")
        os.environ.update(environment)
    return context


def _trial_main(job: Job, sweep: Connection) -> None:
    """The entry point of a trial's process: run the trial, and tell the sweep how it ended."""
    reporter = _Reporter(job, sweep)
    try:
        _set_up_process(job, reporter)
        _run_trial(job, reporter)
        ending = "done", ""
    except (Interrupted, KeyboardInterrupt) as error:
        ending = "pruned" if reporter.is_pruned else "stopped", ""
        if not reporter.is_pruned:
            console.error(str(error) or "interrupted")
    except UserError as error:
        ending = "failed", str(error)
        console.error(str(error))
    except Exception as error:
        ending = "failed", describe_exception(error)
        traceback.print_exc()
    reporter.has_started = True  # makes `on_signal` ignore signals from here on
    with suppress(OSError):
        sweep.send(ending)
    # A forked process skips Python's exit handlers and flushing, which plugins may rely on.
    atexit._run_exitfuncs()
    for each in gc.get_objects():
        if issubclass(type(each), io.IOBase):
            with suppress(Exception):
                each.flush()


@dataclass(eq=False)
class _Reporter(Callback):
    """Sends a trial's scores and warnings to the sweep, and stops the trial if it is pruned."""

    job: Job
    sweep: Connection
    pid: int = field(default_factory=os.getpid)
    has_started: bool = False
    is_pruned: bool = False

    def forward_warning(self, text: str) -> None:
        if os.getpid() == self.pid:  # a data worker's message could interleave with ours
            with suppress(OSError):
                self.sweep.send(("warned", text))

    def pass_started(self, current: Pass) -> None:
        if not self.has_started:  # the folder now belongs to this run
            self.has_started = True
            _write_mark(self.job, has_finished=False)

    def scored(self, result: Mapping[str, Any]) -> None:
        score = result["metrics"].get(result["main"])
        if score is None or not result["step"]:  # at step 0, all trials have the same weights
            return
        with suppress(OSError, EOFError):  # the sweep is gone, and a signal is on its way
            self.sweep.send(("scored", result["epoch"], score))
            if self.job.may_be_pruned and not self.sweep.recv():
                self.is_pruned = True
                notice("The sweep has pruned this trial")
                signal.raise_signal(signal.SIGTERM)

    def on_signal(self, number: int, frame: object) -> None:
        """Abort the trial on a signal during set-up. Later, training handles signals itself."""
        if not self.has_started:
            self.has_started = True
            raise Interrupted("stopped before its first step")


def _set_up_process(job: Job, reporter: _Reporter) -> None:
    """Set up a trial's process: signals, environment, threads, and output to output.txt."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, reporter.on_signal)
    console.on_warning = reporter.forward_warning
    os.environ.clear()
    os.environ.update(job.environment)
    multiprocessing.set_start_method(None, force=True)  # for the data workers
    if job.parallel > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(usable_cores() // job.parallel, 1))
    job.folder.mkdir(parents=True, exist_ok=True)
    with (job.folder / OUTPUT).open("ab") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    threading.Thread(target=_stop_when_sweep_exits, daemon=True).start()


def _stop_when_sweep_exits() -> None:
    sweep = multiprocessing.parent_process()
    assert sweep
    sweep.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _run_trial(job: Job, reporter: _Reporter) -> None:
    with Lock(job.folder / ".lock"):  # the trial of a killed sweep may still be saving
        mark = read_mark(job.folder)
    owns_folder = mark.get("token") == job.token
    if owns_folder and mark.get("has_finished"):
        return
    layers, options = list(job.layers), resolve_options(job.layers)
    if job.is_retry and options.trains and _can_resume(job, owns_folder):
        layers.append(Layer(COMMAND_LINE, {"resume": True}))
    with local_plugins_off(options.no_local_plugins):
        run(layers, [reporter], job.sweep)
    _write_mark(job, has_finished=True)


def _can_resume(job: Job, owns_folder: bool) -> bool:
    if owns_folder and find_checkpoint(job.folder, best=False):
        return True
    url = upload_in(job.layers)  # the upload may hold another machine's attempt
    if not url or (holds_training_run(job.folder) and not owns_folder):
        return False
    return read_remote_token(Remote(url, "upload")) == job.token


def _write_mark(job: Job, has_finished: bool) -> None:
    mark = {"format": _MARK_FORMAT, "token": job.token, "has_finished": has_finished}
    write_text(job.folder / TRIAL_MARK, json.dumps(mark) + "\n")
