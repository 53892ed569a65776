"""File locks, which the operating system releases when their process dies."""

import errno
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from runner.console import console, warn
from runner.errors import FolderLost, UserError
from runner.storage.files import check_may_write, write_checks

console.check_log_path = check_may_write  # the log must not go to a lost folder either


class Lock:
    """A file lock between processes. `with Lock(path):` waits until it is free.

    On a file system without locks it only warns, and every process gets the lock.

    Args:
        path: The lock's file. Its folder must exist.
        guards: A folder that belongs to the holder. If that is moved or replaced meanwhile,
            `atomic_write` refuses to write to its old path, where another process may now work.
    """

    def __init__(self, path: Path, guards: Path | None = None) -> None:
        self._path, self._guarded = path, guards
        self._held = ExitStack()

    def acquire(self, timeout: float = -1) -> bool:
        """Take the lock. Return False if `timeout` seconds pass first; -1 waits for ever."""
        if supports_locks(self._path.parent):
            try:
                self._held.enter_context(FileLock(self._path).acquire(timeout))
            except Timeout:
                return False
        else:
            warn(
                "this file system has no locks, so nothing keeps two runs from using one folder; "
                "on Lustre, mount it with -o flock"
            )
        if self._guarded:
            # Kept open, so that no new file can get its inode number.
            self._file = self._held.enter_context(self._path.open("ab"))
            write_checks.append(self._check_folder_is_ours)
            self._held.callback(write_checks.remove, self._check_folder_is_ours)
        return True

    def release(self) -> None:
        """Give up the lock, if it is held."""
        self._held.close()

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _check_folder_is_ours(self, target: Path) -> None:
        assert self._guarded
        if not target.absolute().is_relative_to(self._guarded.absolute()):
            return
        exists = self._path.exists()
        if not (exists and os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))):
            console.stop_logging()  # the log at that path may be another run's
            raise FolderLost(
                f"{self._guarded} was moved or deleted while it was in use, so nothing more is "
                "written there"
            )


def supports_locks(folder: Path) -> bool:
    """Return whether flock works in `folder`. filelock's fallback stays locked after a kill."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder, prefix=".lock-") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
    return True


@contextmanager
def locked_output(folder: Path) -> Iterator[None]:
    """Create and lock a command's `--output` folder, or raise `UserError` if a job is using it."""
    lock = Lock(folder / ".lock", guards=folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not lock.acquire(timeout=0):
            raise UserError(f"--output {folder}: another job is using this folder")
    except OSError as error:
        cause = "it is a file" if folder.is_file() else str(error.strerror).lower()
        raise UserError(f"--output {folder}: {cause}") from None
    try:
        yield
    finally:
        lock.release()
