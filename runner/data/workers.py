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
#: The DataLoader's `prefetch_factor`: how many steps each worker keeps ready.
_STEPS_AHEAD = 2


class NoSharedMemory(Exception):
    """A worker's batches do not fit into shared memory."""

    def __init__(self, step_bytes: int) -> None:
        super().__init__(step_bytes)
        self.step_bytes = step_bytes


def check_shared_memory(step_bytes: int, workers: int) -> None:
    """Raise unless each worker has room for a step. Past the end, one would die or hang."""
    if _SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free < step_bytes * workers:
        raise NoSharedMemory(step_bytes)


def workers_that_fit(step_bytes: int) -> int:
    """How many workers the free shared memory serves, beside the step in use and the one before."""
    steps = shutil.disk_usage(_SHARED_MEMORY).free // step_bytes
    return max((steps - 2) // (_STEPS_AHEAD + 1), 0)


def start_method() -> str | None:
    """None for Python's default, unless that is a fork server, as it is from Python 3.14.

    A scheduler's SIGTERM reaches the whole job. It would kill that server, and with it the workers
    of a run that has yet to save.
    """
    if sys.version_info >= (3, 14) and multiprocessing.get_start_method() == "forkserver":
        return "fork"
    return None


def leave_signals_to_the_run(closed: ctypes.c_bool, worker: int) -> None:
    """Ctrl-C and job schedulers signal every process, but only the run knows when to stop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if closed.value else None)


def iterate(loader: DataLoader[Any]) -> Iterator[Any]:
    """One pass. A killed worker is reported here, between two steps, where the run can save."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if hasattr(signal, "SIGCHLD") and is_main_thread:
        # torch's own handler would raise at once, perhaps in the middle of an update.
        handler = signal.getsignal(signal.SIGCHLD)
        items = iter(loader)
        if handler is not None:
            signal.signal(signal.SIGCHLD, handler)
    else:
        items = iter(loader)
    try:
        yield from items
    except (RuntimeError, ConnectionError, EOFError, FileNotFoundError) as error:
        if not _shows_lost_worker(error):
            raise
        raise UserError(
            "a data worker was killed, perhaps because memory ran out; try fewer --number_workers"
        ) from None


def _shows_lost_worker(error: Exception) -> bool:
    """torch may notice it, or fail to fetch the shared memory of the worker's last batch."""
    if isinstance(error, RuntimeError):
        return str(error).startswith(("DataLoader worker (pid", "Pin memory thread exited"))
    return any("multiprocessing" in f.filename for f in extract_tb(error.__traceback__)[-1:])
