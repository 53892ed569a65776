"""A sweep's own files behind --upload. Its trials send theirs themselves."""

import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from runner.console import notice, warn
from runner.errors import UserError
from runner.storage.files import writing_to
from runner.storage.locks import Lock
from runner.storage.remote import Remote, RemoteError
from runner.sweeps.store import whole_records

JOURNAL = "study.log"
RESULTS = ("trials.csv", "best.yaml", "scores.png", "curves.png")


class Backup:
    def __init__(self, folder: Path, remote: Remote) -> None:
        self._folder, self.remote = folder, remote
        self._thread = ThreadPoolExecutor(1)
        self._sending: Future[None] | None = None
        self._is_due = False

    def restore_journal(self) -> bool:
        """Add what the copy has and the folder lacks. Returns whether that was all of it."""
        path = self._folder / JOURNAL
        with self._alone(), writing_to(path):
            try:
                theirs = self._journal()
            except RemoteError as error:
                if not path.exists():  # to start anew could repeat days of trials
                    raise
                warn(f"{error}; going on from {self._folder} without a look at the upload")
                return False
            ours = whole_records(path.read_bytes()) if path.exists() else b""
            if ours.startswith(theirs):
                return False
            if not theirs.startswith(ours):
                raise UserError(
                    f"{self.remote}: it holds another sweep than {self._folder} does; name another "
                    "--upload, or go on with that sweep in a new --save"
                )
            notice(f"Taking the record of the trials from {self.remote.url}")
            with path.open("ab") as file:
                file.truncate(len(ours))
                file.write(theirs[len(ours) :])
        return not ours

    def keep_up(self, has_changed: bool) -> None:
        """In the background, since trials may be waiting for the sweep's word."""
        self._is_due |= has_changed
        if self._sending and self._sending.done():
            if error := self._sending.exception():
                warn(f"{error}; it is tried again")
            self._sending = None
        if self._is_due and not self._sending:
            self._is_due, self._sending = False, self._thread.submit(self._send)

    def finish(self) -> None:
        self._thread.shutdown()
        try:
            self._send()
        except RemoteError as error:
            warn(f"{error}; the same command again uploads the results")

    def _send(self) -> None:
        with self._alone():
            for name in (JOURNAL, *RESULTS, "log.txt"):
                if (self._folder / name).exists():
                    (self.remote / name).upload(self._folder / name)

    def _journal(self) -> bytes:
        """Up to its last whole line: it was being written as it was sent."""
        if (self.remote / JOURNAL).info() is None:
            return b""
        with tempfile.TemporaryDirectory() as folder:
            (self.remote / JOURNAL).download(Path(folder, JOURNAL))
            return whole_records(Path(folder, JOURNAL).read_bytes())

    def _alone(self) -> Lock:
        """Several processes may share the folder."""
        return Lock(self._folder / ".upload.lock")
