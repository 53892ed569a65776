"""Detecting dead sweep processes, so that another process can take over their trials."""

import socket
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from runner.storage.files import writing_to
from runner.storage.locks import Lock, supports_locks

HEARTBEAT_SECONDS = 60
TIMEOUT_SECONDS = 600  # generous, since the machines' clocks may differ


class Heartbeat:
    """Shows that a sweep process is alive: by a file lock locally, by timestamps to other hosts."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        # The lock is a second file beside this one, since filelock may remove its own file.
        self._marker = self._folder / ".workers" / f"{uuid.uuid4().hex}.worker"
        self.owner = {"host": socket.gethostname(), "sign": str(self._marker)}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold this process's lock for the duration of the block."""
        lock = Lock(self._marker.with_suffix(".lock"), guards=self._folder)
        with writing_to(self._folder):
            self._marker.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
            self._marker.touch()
        try:
            yield
        finally:
            lock.release()
        # After an error the marker stays, to show that the trials left running have no process.
        with suppress(OSError):
            self._marker.unlink(missing_ok=True)
            self._marker.with_suffix(".lock").unlink()

    def is_owner_alive(self, attrs: Mapping[str, Any]) -> bool:
        """Return whether the process that claimed the trial with these attributes still runs."""
        owner = attrs["owner"]
        if owner == self.owner:
            return True
        if owner["host"] == self.owner["host"]:
            recorded = Path(owner["sign"])
            for path in (self._marker.with_name(recorded.name), recorded):  # the folder may move
                with suppress(OSError):
                    if path.suffix == ".worker" and path.exists() and supports_locks(path.parent):
                        lock = Lock(path.with_suffix(".lock"))
                        is_free = lock.acquire(timeout=0.05)  # another process may be testing it
                        lock.release()
                        return not is_free
        return bool(time.time() < attrs["heartbeat"] + TIMEOUT_SECONDS)
