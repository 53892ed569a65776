"""`--upload`: a background thread mirrors the run's records and checkpoints to a URL."""

import re
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.callbacks.base import Callback
from runner.checkpoint import run_dir
from runner.checkpoint.download import RemoteRun
from runner.checkpoint.run_dir import RunDir
from runner.console import notice, warn
from runner.errors import FolderLost, UserError
from runner.storage.files import check_may_write, link
from runner.storage.remote import Remote, RemoteError

_POLL_SECONDS = 1.0
_RECORDS_INTERVAL_SECONDS = 60.0
_MAX_RETRY_SECONDS = 60.0
_FINAL_RETRY_SECONDS = (0.0, 1.0, 4.0)

#: A file's inode, size and modification time. Hard links to one file have the same version.
_Version = tuple[int, int, int]
#: The upload thread's messages. The main thread prints them, so that no data worker is forked
#: while a line is being written.
_Messages = deque[tuple[Callable[[str], None], str]]


def upload_target(url: str, root: Path) -> Remote:
    """Validate the URL of --upload for the run in `root`."""
    remote = Remote(url, "upload")
    if re.search(r"[*?[]", url):
        raise UserError(f"{remote}: fsspec takes *, ? and [ for patterns; name another folder")
    if remote.is_local_folder(root):
        raise UserError(f"{remote}: this is the run's own folder")
    return remote


class Uploader(Callback):
    """Uploads in the background. Training never waits, so some checkpoints may be skipped."""

    def __init__(self, remote: Remote, folder: RunDir) -> None:
        self._remote, self._root = remote, folder.root
        self._mirrors = [_Mirror(folder.root, remote, folder.role)]
        if folder.records != folder.root:
            self._mirrors.append(_Mirror(folder.records, remote / folder.records.name, folder.role))
        self._messages: _Messages = deque()
        self._is_failing = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="upload", daemon=True)
        self._thread.start()

    def batch_finished(self, *_: Any) -> None:
        self._print_messages()

    def close(self) -> None:
        self._closing.set()
        if isinstance(sys.exception(), KeyboardInterrupt):
            return
        self._print_messages()
        notice(f"Finishing the upload to {self._remote.url}")
        self._thread.join()
        for pause in _FINAL_RETRY_SECONDS:
            time.sleep(pause)
            is_done = self._try_to_send()
            self._print_messages()
            if is_done:
                return
        warn(f"the upload to {self._remote.url} is incomplete; everything is in {self._root}")

    def _watch(self) -> None:
        pause, due = 0.0, 0.0
        while not self._closing.wait(pause):
            start = time.monotonic()
            if start < due and not any(mirror.has_new_checkpoint() for mirror in self._mirrors):
                pause = _POLL_SECONDS
            elif self._try_to_send():
                due = time.monotonic() + _RECORDS_INTERVAL_SECONDS
                pause = _POLL_SECONDS
            else:
                due, pause = 0.0, min(max(2 * pause, _POLL_SECONDS), _MAX_RETRY_SECONDS)

    def _try_to_send(self) -> bool:
        try:
            for mirror in self._mirrors:
                mirror.send(self._messages)
        except FolderLost:
            return True  # the run itself stops, and says so
        except (UserError, OSError) as error:
            if not self._is_failing:
                self._messages.append((warn, f"{error}; the upload will be tried again"))
            self._is_failing = True
            return False
        if self._is_failing:
            self._messages.append((notice, f"The upload to {self._remote.url} has caught up"))
        self._is_failing = False
        return True

    def _print_messages(self) -> None:
        while self._messages:
            show, text = self._messages.popleft()
            show(text)


class _Mirror:
    """Keeps a remote copy of one folder of records up to date."""

    def __init__(self, local: Path, remote: Remote, role: str) -> None:
        self._local, self._remote, self._role = local, remote, role
        self._sent: dict[str, _Version] = {}
        self._has_room = False
        self._archive: Remote | None = None  # where an earlier upload moves, the same on each retry

    def has_new_checkpoint(self) -> bool:
        return any(map(run_dir.is_checkpoint, self._changed()))

    def send(self, messages: _Messages) -> None:
        check_may_write(self._local)  # or another run's files would be sent in place of ours
        if not self._has_room:
            self._make_room(messages)
        staging = self._local / ".upload"
        try:
            versions = self._snapshot(staging)
            for name in sorted(versions, key=_upload_order):
                # A hard link of a file that is uploaded already is copied on the remote side.
                twins = [other for other, sent in self._sent.items() if sent == versions[name]]
                source = self._remote / twins[-1] if twins else None
                (self._remote / name).upload(staging / name, source)
                self._sent[name] = versions[name]
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        for name in list(self._sent):  # delete what --keep_checkpoints has deleted locally
            if run_dir.epoch_of(name) is not None and not (self._local / name).exists():
                del self._sent[name]
                try:
                    (self._remote / name).remove()
                except RemoteError as error:  # a bucket may not allow it, and nothing is lost
                    messages.append((warn, f"{error}; this old epoch stays in the upload"))

    def _changed(self) -> list[str]:
        names = run_dir.own_files(self._local)
        return [name for name in names if self._sent.get(name) != _version(self._local / name)]

    def _snapshot(self, staging: Path) -> dict[str, _Version]:
        """Copy the changed files to `staging`, checkpoints first, so that no record is older."""
        versions: dict[str, _Version] = {}
        # List them again for each kind, since the run may have saved in the meantime.
        for kind in (run_dir.is_latest, run_dir.is_checkpoint, bool):
            for name in [name for name in self._changed() if kind(name) and name not in versions]:
                path, staged = self._local / name, staging / name
                version = _version(path)  # first, so that a change in between is sent again
                if not path.exists():
                    continue
                if run_dir.is_checkpoint(name):
                    link(path, staged)
                else:
                    staged.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, staged)
                versions[name] = version
        return versions

    def _make_room(self, messages: _Messages) -> None:
        """Move any other run's upload to `previous/`, so that nothing of it is overwritten."""
        uploaded = RemoteRun.at(self._remote)
        if uploaded.is_training_run and not run_dir.holds_training_run(self._local):
            self._remote = self._remote / self._role
            uploaded = RemoteRun.at(self._remote)
        if uploaded.is_no_further_than(self._local):
            epochs = [name for name in uploaded.sizes if run_dir.epoch_of(name) is not None]
            for name in sorted(epochs, key=_upload_order)[:-1]:  # these never change again
                self._sent[name] = _version(self._local / name)
            self._sent = {n: v for n, v in self._sent.items() if v[1] == uploaded.sizes[n]}
        elif earlier := {*uploaded.sizes} | ({*uploaded.names} & {*run_dir.own_files(self._local)}):
            previous = self._remote / "previous"
            self._archive = self._archive or previous / run_dir.next_number(previous.names())
            # The files that identify the run move last, in case this is interrupted.
            for name in sorted(earlier, key=lambda n: (n == "args.txt", run_dir.is_events(n))):
                (self._remote / name).move_to(self._archive / name)
            messages.append((notice, f"An earlier run's upload moved to {self._archive.url}"))
        self._has_room = True


def _version(path: Path) -> _Version:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return -1, -1, -1


def _upload_order(name: str) -> tuple[int, int]:
    """Return a sort key for uploading, such that a run can resume from any partial upload."""
    if (epoch := run_dir.epoch_of(name)) is not None:
        return 4, epoch
    if run_dir.is_checkpoint(name):
        return 3 if run_dir.is_latest(name) else 2, len(name)
    return 0 if run_dir.is_events(name) else 1, 0
