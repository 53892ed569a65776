"""`--upload` of a sweep's journal (its trial store), results and log. Trials upload their own."""

import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from runner.console import notice, warn
from runner.errors import UserError
from runner.storage.files import writing_to
from runner.storage.locks import Lock
from runner.storage.remote import Remote, RemoteError
from runner.sweeps.store import complete_records

JOURNAL = "study.log"
RESULTS = ("trials.csv", "best.yaml", "scores.png", "curves.png")


class Backup:
    """Keeps a remote copy of a sweep's files, and restores the journal from it."""

    def __init__(self, folder: Path, remote: Remote) -> None:
        self._folder, self._remote = folder, remote
        self._lock_file = folder / ".upload.lock"  # several processes may share the folder
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._is_due = False

    def restore_journal(self) -> bool:
        """Update the local journal from the uploaded one. Return True if it was empty before."""
        path = self._folder / JOURNAL
        with Lock(self._lock_file), writing_to(path), tempfile.TemporaryDirectory() as scratch:
            downloaded = Path(scratch, JOURNAL)
            try:
                if (self._remote / JOURNAL).info() is not None:
                    (self._remote / JOURNAL).download(downloaded)
            except RemoteError as error:
                if not path.exists():  # starting over could repeat days of trials
                    raise
                warn(f"{error}; resuming from {self._folder} without checking the upload")
                return False
            # The last record may be cut off, since the journal is uploaded while it grows.
            local, remote = _read_journal(path), _read_journal(downloaded)
            if local.startswith(remote):
                return False
            if not remote.startswith(local):
                raise UserError(
                    f"{self._remote}: it holds another sweep than {self._folder} does; name "
                    "another --upload, or resume that sweep in a new --save"
                )
            notice(f"Restoring the record of the trials from {self._remote.url}")
            with path.open("ab") as file:
                file.truncate(len(local))
                file.write(remote[len(local) :])
        return not local

    def sync(self, has_changed: bool) -> None:
        """Start a background upload if files have changed, so that no trial has to wait."""
        self._is_due |= has_changed
        if self._pending and self._pending.done():
            if error := self._pending.exception():
                warn(f"{error}; the upload will be tried again")
            self._pending = None
        if self._is_due and not self._pending:
            self._is_due, self._pending = False, self._thread.submit(self._upload)

    def finish(self) -> None:
        self._thread.shutdown()
        try:
            self._upload()
        except RemoteError as error:
            warn(f"{error}; repeat the command to upload the results")

    def _upload(self) -> None:
        with Lock(self._lock_file):
            for name in (JOURNAL, *RESULTS, "log.txt"):
                if (self._folder / name).exists():
                    (self._remote / name).upload(self._folder / name)


def _read_journal(path: Path) -> bytes:
    return complete_records(path.read_bytes()) if path.exists() else b""
