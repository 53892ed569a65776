"""The copy of a run at a URL: `--upload` keeps it current, and `--resume` downloads it."""

import hashlib
import re
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from runner.callbacks.base import Callback
from runner.checkpoint import run_dir
from runner.checkpoint.run_dir import RunDir
from runner.console import notice, warn
from runner.errors import FolderLost, UserError
from runner.runtime.distributed import World
from runner.storage.files import check_may_write, link, write_text, writing_to
from runner.storage.locks import Lock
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
    """Validate the --upload URL for the run in `root`, and return it as a `Remote`."""
    remote = Remote(url, "upload")
    if re.search(r"[*?[]", url):
        raise UserError(f"{remote}: fsspec takes *, ? and [ for patterns; name another folder")
    if remote.is_local_folder(root):
        raise UserError(f"{remote}: this is the run's own folder")
    return remote


class Uploader(Callback):
    """Uploads a run's files in a thread. Training never waits, so checkpoints may be skipped."""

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
    """Keeps the remote copy of one run folder up to date."""

    def __init__(self, local: Path, remote: Remote, role: str) -> None:
        self._local, self._remote, self._role = local, remote, role
        self._sent: dict[str, _Version] = {}
        self._has_room = False
        self._archive: Remote | None = None  # where an earlier upload is moved; kept for retries

    def has_new_checkpoint(self) -> bool:
        return any(map(run_dir.is_checkpoint, self._changed()))

    def send(self, messages: _Messages) -> None:
        check_may_write(self._local)  # the folder may now hold another run's files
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
        """Copy the changed files to `staging`. Checkpoints go first, so no log lags behind them."""
        versions: dict[str, _Version] = {}
        # List them again for each kind, since the run may have saved in the meantime.
        for kind in (run_dir.is_latest, run_dir.is_checkpoint, bool):
            for name in [name for name in self._changed() if kind(name) and name not in versions]:
                path, staged = self._local / name, staging / name
                version = _version(path)  # read first, so a change during the copy is sent again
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
        """Move another run's upload at this URL to `previous/`, so that it is not overwritten."""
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


_MAX_ARGS_BYTES = 2**20


@dataclass(frozen=True)
class RemoteRun:
    """A listing of a run's folder at a URL."""

    remote: Remote
    model: str | None  # as its args.txt names it
    sizes: dict[str, int]  # of the run's own files, by relative name
    names: list[str]  # of all files

    @classmethod
    def at(cls, remote: Remote) -> "RemoteRun":
        sizes = remote.sizes(run_dir.holds_records)
        arguments = (remote / "args.txt").read_head(_MAX_ARGS_BYTES) if "args.txt" in sizes else b""
        model = run_dir.model_named_in(arguments.decode(errors="replace"))
        own = {name: size for name, size in sizes.items() if run_dir.is_own(name, model)}
        return cls(remote, model, own, list(sizes))

    @property
    def is_training_run(self) -> bool:
        return "args.txt" in self.sizes and any(name.startswith("train/") for name in self.sizes)

    def is_no_further_than(self, local: Path) -> bool:
        """Return whether this upload is the same run as `local`, and is not ahead of it.

        It compares TensorBoard event files: each start of a run creates new ones, which only grow.
        """
        events = {local / name: n for name, n in self.sizes.items() if run_dir.is_events(name)}
        return bool(events) and all(p.exists() and p.stat().st_size >= n for p, n in events.items())


def download_checkpoint(remote: Remote, best: bool) -> Path:
    """Download a checkpoint into the cache, unless it is current. The URL may be a run's folder."""
    if _require_info(remote)["type"] == "directory":
        run = RemoteRun.at(remote)
        name = run_dir.checkpoint_among(run.names, run.model, best, remote.url)
        if name is None:
            raise run_dir.no_checkpoint_error(str(remote))
        remote = remote / name
    folder = Path(torch.hub.get_dir(), "runner", hashlib.sha256(remote.url.encode()).hexdigest())
    path, stamp, partial = folder / remote.name, folder / ".version", folder / ".partial"
    with writing_to(path):
        folder.mkdir(parents=True, exist_ok=True)
        with Lock(folder / ".lock"):  # one process downloads for all
            version = ascii(sorted(_require_info(remote).items()))
            if not (path.exists() and stamp.exists() and stamp.read_text() == version):
                notice(f"Downloading {remote.url}")
                remote.download(partial)
                partial.replace(path)
                write_text(stamp, version)
    return path


def restore_run(remote: Remote, root: Path, world: World, is_required: bool) -> bool:
    """Download an uploaded training run into `root`, unless `root` is at least as far along.

    Return whether there is such a run. With `is_required`, a missing URL is an error.
    """
    outcome: bool | UserError = False
    try:
        outcome = world.is_main_process and _restore(remote, root, is_required)
    except UserError as error:
        outcome = error  # raised after the gather, which the other processes wait for
    outcome = world.gather(outcome)[0]
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def check_upload_not_ahead(remote: Remote, root: Path) -> None:
    """Raise if the upload is ahead of the run in `root`, since uploading would overwrite it."""
    with suppress(RemoteError):  # the uploader will warn of it
        run = RemoteRun.at(remote)
        if run.is_training_run and _is_same_run(run, root) and not run.is_no_further_than(root):
            raise UserError(
                f"{remote}: the run has continued there since {root} was written; fetch it with "
                f"--resume {remote.url} --save {root}, or name another --upload"
            )


def _require_info(remote: Remote) -> dict[str, object]:
    info = remote.info()
    if info is None:
        raise UserError(f"{remote}: there is no such file or folder")
    return info


def _restore(remote: Remote, root: Path, is_required: bool) -> bool:
    has_checkpoint = run_dir.find_checkpoint(root, best=False) is not None
    try:
        if is_required and _require_info(remote)["type"] != "directory":
            return False
        run = RemoteRun.at(remote)
    except RemoteError as error:
        if is_required or not has_checkpoint:  # starting over could lose days of training
            raise
        warn(f"{error}; resuming from {root} without checking the upload")
        return False
    if not run.is_training_run:
        return False
    if run.is_no_further_than(root) and has_checkpoint:
        notice(f"{root} has come at least as far as {remote.url}, so nothing is downloaded")
    elif is_required or not has_checkpoint or _is_same_run(run, root):
        with run_dir.locked(root):
            _download(run, root)
    return True


def _is_same_run(run: RemoteRun, root: Path) -> bool:
    return any((root / name).exists() for name in run.sizes if run_dir.is_events(name))


def _download(run: RemoteRun, root: Path) -> None:
    notice(f"Downloading the run at {run.remote.url} into {root}")
    folder, staging = RunDir(root, run.model or "", "training"), root / ".download"
    # Download the latest checkpoint first, so that a live run's logs do not end before it.
    names = sorted({*run.sizes} - {folder.latest_alias.name}, key=lambda n: n != folder.latest.name)
    try:
        for name in names:
            (run.remote / name).download(staging / name)
        folder.archive_previous_run([])
        with writing_to(root):
            for name in sorted(names, key=run_dir.is_events):  # events last: they mark completion
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).replace(root / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    with suppress(UserError):  # the run may have ended before its first checkpoint
        link(folder.latest, folder.latest_alias)
