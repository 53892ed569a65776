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
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from runner.callbacks.base import Callback, Pass
from runner.checkpoint.run_dir import TRIAL_MARK, checkpoint_in, holds_training_run
from runner.components.discovery import local_plugins_off
from runner.config.config import COMMAND_LINE, Layer
from runner.config.resolve import resolve_options, upload_in
from runner.console import console, notice
from runner.engine.run import run
from runner.errors import Interrupted, UserError, describe_fault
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
