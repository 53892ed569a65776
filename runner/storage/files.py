"""Reading text files, and atomic writes, so that a crash never leaves half a file."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from runner.errors import UserError

#: Functions that are called with each path before it is written, and may raise. Locks add theirs.
write_checks: list[Callable[[Path], None]] = []


def read_text(path: Path, limit: int) -> str:
    """Read a text file in UTF-8, UTF-16 or Windows-1252. Error messages leave out the path.

    Args:
        path: The file.
        limit: The maximum file size, in bytes.
    """
    try:
        if path.stat().st_size > limit:
            raise UserError(f"it is over the limit of {limit // 2**20:,} MiB")
        if not (path.is_file() or path.is_dir() or path.is_fifo()):  # a device may never end
            raise UserError("it is not a file")
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(str(error.strerror).lower()) from None
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError("this is a workbook or an archive; save the sheet as CSV, or unpack it")
    from ftfy import guess_bytes  # imported late, since it is slow to import

    try:
        text, encoding = guess_bytes(raw)
    except UnicodeDecodeError:
        raise UserError("its UTF-16 text is cut off or damaged") from None
    if encoding == "macroman":  # ftfy guesses it only because the lines end in \r.
        return raw.decode("cp1252", "replace")
    return text.removeprefix("\ufeff")


def check_may_write(path: Path) -> None:
    """Raise `FolderLost` if `path` is in a folder that was moved or deleted after we locked it."""
    for check in list(write_checks):  # a copy, since an upload's thread calls this too
        check(path)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block, such as a full disk, into a `UserError` that names `path`."""
    try:
        check_may_write(path)
        yield
    except (OSError, RuntimeError) as error:
        # torch.save catches the OSError, then raises a RuntimeError of its own while closing.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise UserError(f"cannot write {path}: {cause.strerror or cause}") from error


@contextmanager
def atomic_write(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` only once it is complete.

    Args:
        path: The file to write. Missing folders are created.
        durable: Call fsync, so that the file also survives a power cut.
    """
    with _replacing(path) as partial, partial.open("wb") as file:
        yield file
        if durable:
            file.flush()
            os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def link(source: Path, alias: Path) -> None:
    """Hard-link `alias` to `source`, or copy the file if the file system has no hard links."""
    with _replacing(alias) as partial:
        try:
            partial.hardlink_to(source)
        except (OSError, NotImplementedError):
            shutil.copyfile(source, partial)


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    # The name is fixed, so that the leftovers of killed runs do not pile up.
    partial = path.with_name(f".{path.name}.partial")
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # it may be a hard link to a finished file
        try:
            yield partial
            check_may_write(path)  # again, since a large file takes a while
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink(missing_ok=True)
