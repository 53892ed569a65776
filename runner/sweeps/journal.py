"""Optuna's journal file, kept readable after a write that a full disk or a kill cut short."""

import json
import os
from pathlib import Path

from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

from runner.errors import UserError
from runner.storage.files import check_may_write

_RECORD_START = b'{"op_code"'


def open_journal(place: str) -> JournalStorage:
    path = Path(place).expanduser().absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(0)
        start = file.read(len(_RECORD_START))
    if start.startswith(b"SQLite"):
        raise UserError(f"a database is named by a URL: sqlite:///{place}")
    if not _RECORD_START.startswith(start):
        raise UserError("this file is no journal of Optuna's")
    lock = _RepairingLock(path)
    contents = path.read_bytes()
    if whole_records(contents) != contents:
        lock.acquire()
        try:
            with path.open("r+b") as file:
                repaired = whole_records(file.read())
                file.seek(0)
                file.write(repaired)
        finally:
            lock.release()
    return JournalStorage(JournalFileBackend(str(path), lock))


def whole_records(contents: bytes) -> bytes:
    """A journal without half-written records. Each whole one stays at its offset."""
    return b"".join(_last_record(line) + b"\n" for line in contents.split(b"\n")[:-1])


def _last_record(line: bytes) -> bytes:
    """A record that was appended to half of another gets spaces in place of that half."""
    start = line.rfind(_RECORD_START)
    if start > 0:
        try:
            json.loads(line)
        except ValueError:
            return b" " * start + line[start:]
    return line


class _RepairingLock(JournalFileOpenLock):
    """Optuna takes it before each write. Half a record at the end would spoil the next one."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._journal = path

    def acquire(self) -> bool:
        check_may_write(self._journal)
        super().acquire()
        try:
            with self._journal.open("r+b") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
                if file.read() != b"\n":
                    file.seek(0)
                    file.truncate(file.read().rfind(b"\n") + 1)
        except BaseException:
            self.release()
            raise
        return True
