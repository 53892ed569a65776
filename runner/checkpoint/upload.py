"""`--upload`: a thread keeps a copy of the run's records and checkpoints behind a URL."""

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

_SECONDS_BETWEEN_LOOKS = 1.0
_SECONDS_BETWEEN_RECORDS = 60.0
_LONGEST_PAUSE = 60.0
_LAST_PAUSES = (0.0, 1.0, 4.0)

#: Tells a file's contents from what it held before. The names of one file have the same.
_Version = tuple[int, int, int]
_Say = Callable[[Callable[[str], None], str], None]


def upload_target(url: str, root: Path) -> Remote:
    remote = Remote(url, "upload")
    if re.search(r"[*?[]", url):
        raise UserError(f"{remote}: fsspec takes *, ? and [ for patterns; name another folder")
    if remote.is_folder(root):
        raise UserError(f"{remote}: this is the run's own folder")
    return remote


class Uploader(Callback):
    """Training never waits for it: of the checkpoints written meanwhile, it takes the newest."""

    def __init__(self, remote: Remote, folder: RunDir) -> None:
        self._remote, self._root = remote, folder.root
        self._places = [_Place(folder.root, remote, folder.role)]
        if folder.records != folder.root:
            self._places.append(_Place(folder.records, remote / folder.records.name, folder.role))
        # The run's own thread speaks for this one, so that no data worker is forked in mid-line.
        self._unsaid: deque[tuple[Callable[[str], None], str]] = deque()
        self._is_failing = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="upload", daemon=True)
        self._thread.start()

    def batch_finished(self, *_: Any) -> None:
        self._speak()

    def close(self) -> None:
        self._closing.set()
        if isinstance(sys.exception(), KeyboardInterrupt):
            return
        self._speak()
        notice(f"Finishing the upload to {self._remote.url}")
        self._thread.join()
        for pause in _LAST_PAUSES:
            time.sleep(pause)
            is_done = self._try_to_send()
            self._speak()
            if is_done:
                return
        warn(f"the upload to {self._remote.url} is incomplete; everything is in {self._root}")

    def _follow(self) -> None:
        pause, due = 0.0, 0.0
        while not self._closing.wait(pause):
            start = time.monotonic()
            if start < due and not any(place.has_new_checkpoint() for place in self._places):
                pause = _SECONDS_BETWEEN_LOOKS
            elif self._try_to_send():
                due = time.monotonic() + _SECONDS_BETWEEN_RECORDS
                pause = _SECONDS_BETWEEN_LOOKS
            else:
                due, pause = 0.0, min(max(2 * pause, _SECONDS_BETWEEN_LOOKS), _LONGEST_PAUSE)

    def _try_to_send(self) -> bool:
        try:
            for place in self._places:
                place.send(lambda tell, text: self._unsaid.append((tell, text)))
        except FolderLost:
            return True  # the run itself stops, and says so
        except (UserError, OSError) as error:
            if not self._is_failing:
                self._unsaid.append((warn, f"{error}; the upload will be tried again"))
            self._is_failing = True
            return False
        if self._is_failing:
            self._unsaid.append((notice, f"The upload to {self._remote.url} has caught up"))
        self._is_failing = False
        return True

    def _speak(self) -> None:
        while self._unsaid:
            tell, text = self._unsaid.popleft()
            tell(text)


class _Place:
    """One folder of records, and its copy."""

    def __init__(self, local: Path, remote: Remote, role: str) -> None:
        self._local, self._remote, self._role = local, remote, role
        self._sent: dict[str, _Version] = {}
        self._has_room = False
        #: Where an earlier upload moves to, however many tries that takes.
        self._shelf: Remote | None = None

    def has_new_checkpoint(self) -> bool:
        return any(map(run_dir.is_checkpoint, self._changed()))

    def send(self, say: _Say) -> None:
        check_may_write(self._local)  # or another run's files would be sent in place of ours
        if not self._has_room:
            self._make_room(say)
        staging = self._local / ".upload"
        try:
            versions, twins = self._freeze(staging), {v: n for n, v in self._sent.items()}
            for name in sorted(versions, key=_turn):
                twin = twins.get(versions[name])
                is_there = twin and self._sent.get(twin) == versions[name]
                source = self._remote / twin if twin and is_there else None
                (self._remote / name).upload(staging / name, source)
                self._sent[name], twins[versions[name]] = versions[name], name
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        for name in list(self._sent):  # as --keep_checkpoints has done here
            if run_dir.epoch_of(name) is not None and not (self._local / name).exists():
                del self._sent[name]
                try:
                    (self._remote / name).remove()
                except RemoteError as error:  # a bucket may not allow it, and nothing is lost
                    say(warn, f"{error}; this old epoch stays in the upload")

    def _changed(self) -> list[str]:
        names = run_dir.own_files(self._local)
        return [name for name in names if self._sent.get(name) != _version(self._local / name)]

    def _freeze(self, staging: Path) -> dict[str, _Version]:
        """Hold the changed files as they are now. No record is older than the checkpoints."""
        versions: dict[str, _Version] = {}
        # Looked at anew for each kind, since the run may have saved in the meantime.
        for kind in (run_dir.is_latest, run_dir.is_checkpoint, bool):
            for name in [name for name in self._changed() if kind(name) and name not in versions]:
                path, held = self._local / name, staging / name
                version = _version(path)  # first, so that a change in between is sent again
                if not path.exists():
                    continue
                if run_dir.is_checkpoint(name):
                    link(path, held)
                else:
                    held.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, held)
                versions[name] = version
        return versions

    def _make_room(self, say: _Say) -> None:
        """As in the run's own folder, nothing of another run is overwritten."""
        there = RemoteRun.at(self._remote)
        if there.is_training_run and not run_dir.holds_training_run(self._local):
            self._remote = self._remote / self._role
            there = RemoteRun.at(self._remote)
        if there.is_past_of(self._local):
            epochs = [name for name in there.sizes if run_dir.epoch_of(name) is not None]
            for name in sorted(epochs, key=_turn)[:-1]:  # which never change again
                self._sent[name] = _version(self._local / name)
            self._sent = {n: v for n, v in self._sent.items() if v[1] == there.sizes[n]}
        elif earlier := {*there.sizes} | ({*there.names} & {*run_dir.own_files(self._local)}):
            shelves = self._remote / "previous"
            shelf = self._shelf = self._shelf or shelves / run_dir.next_number(shelves.names())
            # Last goes what tells of the run, in case this is cut short.
            for name in sorted(earlier, key=lambda n: (n == "args.txt", run_dir.is_events(n))):
                (self._remote / name).move_to(shelf / name)
            say(notice, f"An earlier run's upload moved to {shelf.url}")
        self._has_room = True


def _version(path: Path) -> _Version:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return -1, -1, -1


def _turn(name: str) -> tuple[int, int]:
    """The order in which any part of an upload can be resumed from."""
    if (epoch := run_dir.epoch_of(name)) is not None:
        return 4, epoch
    if run_dir.is_checkpoint(name):
        return 3 if run_dir.is_latest(name) else 2, len(name)
    return 0 if run_dir.is_events(name) else 1, 0
