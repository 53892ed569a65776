"""The DataLoader's worker processes: how they start, their signals, and their shared memory."""

import ctypes
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from traceback import extract_tb
from typing import Any

from torch.utils.data import DataLoader

from runner.errors import UserError

_SHARED_MEMORY = Path("/dev/shm")
_PREFETCH_FACTOR = 2  # the DataLoader's default: the steps that each worker keeps ready


class NoSharedMemory(Exception):
    """A worker's batches do not fit into shared memory."""

    def __init__(self, step_bytes: int) -> None:
        super().__init__(step_bytes)
        self.step_bytes = step_bytes


def check_shared_memory(step_bytes: int, workers: int) -> None:
    """Raise unless shared memory holds a step for each worker, which would else die or hang."""
    if _SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free < step_bytes * workers:
        raise NoSharedMemory(step_bytes)


def workers_that_fit(step_bytes: int) -> int:
    """Count the workers that fit in shared memory, beside the current and the previous step."""
    steps = shutil.disk_usage(_SHARED_MEMORY).free // step_bytes
    return max((steps - 2) // (_PREFETCH_FACTOR + 1), 0)


def start_method() -> str | None:
    """Return the workers' start method: None for the default, but never 3.14's fork server.

    A scheduler's SIGTERM reaches the whole job. It would kill that server, and with it the workers
    of a run that has yet to save.
    """
    if sys.version_info >= (3, 14) and multiprocessing.get_start_method() == "forkserver":
        return "fork"
    return None


def ignore_stop_signals(closed: ctypes.c_bool, worker: int) -> None:
    """Make a worker ignore Ctrl-C and SIGTERM, since only the run knows when to stop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if closed.value else None)


def iterate(loader: DataLoader[Any]) -> Iterator[Any]:
    """Yield a loader's items. A killed worker is reported between steps, where a run can save."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
    items = iter(loader)
    if handler is not None and is_main_thread:
        # torch has installed a handler that raises at once, perhaps in the middle of an update.
        signal.signal(signal.SIGCHLD, handler)
    try:
        yield from items
    except (RuntimeError, ConnectionError, EOFError, FileNotFoundError) as error:
        if not _is_worker_death(error):
            raise
        raise UserError(
            "a data worker was killed, perhaps because memory ran out; try fewer --number_workers"
        ) from None


def _is_worker_death(error: Exception) -> bool:
    """Recognize a dead worker: torch reports it, or fails to fetch its last batch's memory."""
    if isinstance(error, RuntimeError):
        return str(error).startswith(("DataLoader worker (pid", "Pin memory thread exited"))
    return any("multiprocessing" in f.filename for f in extract_tb(error.__traceback__)[-1:])
