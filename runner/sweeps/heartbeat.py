"""Whether the process that has claimed a trial is still there."""

import socket
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from runner.storage.files import writing_to
from runner.storage.locks import Lock, supports_locks

SECONDS_BETWEEN_HEARTBEATS = 60
#: Generous, since the machines' clocks may differ.
SECONDS_OF_SILENCE = 600


class Heartbeat:
    """On its own machine a process shows by a lock, and on others by its trials' heartbeats."""

    def __init__(self, folder: Path) -> None:
        self._sign = folder.absolute() / ".workers" / f"{uuid.uuid4().hex}.worker"
        self.owner = {"host": socket.gethostname(), "sign": str(self._sign)}

    @contextmanager
    def shown(self) -> Iterator[None]:
        lock = _lock_of(self._sign, guards=self._sign.parent.parent)
        with writing_to(self._sign.parent.parent):
            self._sign.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
            self._sign.touch()
        try:
            yield
        finally:
            lock.release()
        # After an error the sign stays, to show that the trials left running have no process.
        for path in (self._sign, self._sign.with_suffix(".lock")):
            with suppress(OSError):
                path.unlink()

    def vouches_for(self, notes: Mapping[str, Any]) -> bool:
        owner = notes["owner"]
        if owner == self.owner:
            return True
        if owner["host"] == self.owner["host"]:
            # The folder may have been moved since.
            for sign in (self._sign.with_name(Path(owner["sign"]).name), Path(owner["sign"])):
                with suppress(OSError):
                    if sign.suffix == ".worker" and sign.exists() and supports_locks(sign.parent):
                        return _is_held(sign)
        return bool(time.time() < notes["heartbeat"] + SECONDS_OF_SILENCE)


def _lock_of(sign: Path, guards: Path | None = None) -> Lock:
    """Apart from the sign, since filelock may remove its own file."""
    return Lock(sign.with_suffix(".lock"), guards)


def _is_held(sign: Path) -> bool:
    lock = _lock_of(sign)
    is_free = lock.acquire(timeout=0.05)  # another process may be looking too
    lock.release()
    return not is_free
