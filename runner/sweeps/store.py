"""The trial store: an Optuna study, in a journal file or a database, shared by all processes.

Processes claim trials without a lock. Each attempt at a trial is one entry of the study, written in
one call, and entries are numbered in the order of writing. So when two processes claim the same
attempt, the lower number wins, and both can see that.
"""

import json
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.distributions import FloatDistribution
from optuna.exceptions import DuplicatedStudyError, UpdateFinishedTrialError
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.study import StudyDirection
from optuna.trial import TrialState, create_trial

from runner.errors import FolderLost, UserError
from runner.storage.files import check_may_write
from runner.sweeps.axes import is_number, json_key
from runner.sweeps.heartbeat import Heartbeat

#: A "stopped" trial was left unfinished, and any process may resume it.
State = Literal["running", "stopped", "done", "pruned", "failed"]

OPTUNA_STATES: dict[State, TrialState] = {
    "running": TrialState.RUNNING,
    "done": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "stopped": TrialState.FAIL,
}
_RECORD_START = b'{"op_code"'


class StorageError(UserError):
    """The sweep's storage cannot be read or written. The failure may be temporary."""


@dataclass(frozen=True)
class Trial:
    """A trial: one set of values for the varied flags, with the state of its latest attempt."""

    number: int  # from 1, in the order of first claims
    values: Mapping[str, Any]
    state: State
    score: float | None = None
    token: str = ""  # a unique id, also across sweeps
    attempt: int = 0
    entry: int = 0  # the attempt's number in the Optuna study
    reports: Mapping[int, float] = field(default_factory=dict)  # validation scores, by epoch
    attrs: Mapping[str, Any] = field(default_factory=dict)  # owner, heartbeat, outcome, cause

    @property
    def name(self) -> str:
        return f"trial-{self.number:03d}"


class TrialStore:
    """Reads, claims and finishes the trials of the study `name` at a journal's path or a URL."""

    def __init__(self, location: str, name: str, maximize: bool, heartbeat: Heartbeat) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.name, self._heartbeat = name, heartbeat
        #: The location for messages, without any password.
        self.location = re.sub(r"(?<=://)([^/:@]*):.*@|(?<=password=)[^&]*", r"\1***@", location)
        #: Renames the flags of stored trials, which an earlier command may have spelt otherwise.
        self.respell: Callable[[Mapping[str, Any]], dict[str, Any]] = dict
        self._direction = StudyDirection.MAXIMIZE if maximize else StudyDirection.MINIMIZE
        with self._reporting_errors():
            self._storage = (_open_database if "://" in location else _open_journal)(location)
            self._open_study()

    def study_attr(self, name: str, default: Any = None) -> Any:
        with self._reporting_errors():
            return self._storage.get_study_user_attrs(self._study).get(name, default)

    def set_study_attr(self, name: str, value: Any) -> None:
        with self._reporting_errors():
            self._storage.set_study_user_attr(self._study, name, value)

    def is_empty(self) -> bool:
        with self._reporting_errors():
            return not self._storage.get_n_trials(self._study)

    def clear(self) -> None:
        """Replace the study with an empty one."""
        with self._reporting_errors():
            self._storage.delete_study(self._study)
            self._open_study()

    def trials(self) -> list[Trial]:
        """Return all trials, in the order of their numbers."""
        with self._reporting_errors():
            entries = self._storage.get_all_trials(self._study, deepcopy=False)
        found: dict[str, Trial] = {}
        for entry in entries:
            attrs = entry.user_attrs
            if "token" not in attrs:  # another tool wrote it
                continue
            values = self.respell(attrs["values"])
            earlier = found.get(json_key(values))
            if earlier is None or attrs["attempt"] > earlier.attempt:
                found[json_key(values)] = Trial(
                    number=earlier.number if earlier else len(found) + 1,
                    values=values,
                    state=attrs.get("state", "failed") if entry.state.is_finished() else "running",
                    score=entry.value,
                    token=earlier.token if earlier else attrs["token"],
                    attempt=attrs["attempt"],
                    entry=entry.number,
                    reports=entry.intermediate_values,
                    attrs=attrs,
                )
        return list(found.values())

    def is_abandoned(self, trial: Trial) -> bool:
        """Return whether a trial is recorded as running although its process is gone."""
        if trial.state != "running" or self._heartbeat.is_owner_alive(trial.attrs):
            return False
        # Read it again, since its process may have finished it and exited in the meantime.
        now = self.trials()[trial.number - 1]
        return (now.entry, now.state) == (trial.entry, "running")

    def claim(self, values: Mapping[str, Any], earlier: Trial | None = None) -> Trial | None:
        """Claim a new trial, or an `earlier` one again. Return None if another process wins."""
        attrs = {"values": dict(values), "attempt": earlier.attempt + 1 if earlier else 0}
        attrs |= {"token": uuid.uuid4().hex, "owner": self._heartbeat.owner}
        # Params are only for Optuna's tools. Only numbers go in: it rejects changing choices.
        numbers = {flag: float(v) for flag, v in values.items() if is_number(v) and abs(v) < 1e300}
        template = create_trial(
            state=TrialState.RUNNING,
            params=numbers,
            distributions={flag: FloatDistribution(v, v) for flag, v in numbers.items()},
            user_attrs=attrs | {"heartbeat": time.time()},
            intermediate_values=dict(earlier.reports) if earlier else {},
        )
        with self._reporting_errors():
            trial_id = self._storage.create_new_trial(self._study, template)
            entry = self._storage.get_trial_number_from_id(trial_id)
        won = next((trial for trial in self.trials() if trial.entry == entry), None)
        if not won:
            self.finish(entry, "stopped", cause="another process was quicker")
        elif earlier and earlier.state == "running":
            self.finish(earlier.entry, "stopped", cause="its process was gone")
        return won

    def report(self, entry: int, epoch: int, score: float) -> None:
        """Record a validation score of a running attempt."""
        with self._updating(entry) as trial_id:
            self._storage.set_trial_intermediate_value(trial_id, epoch, score)

    def send_heartbeat(self, entry: int) -> bool:
        """Mark an attempt as alive. Return False if another process has taken its trial over."""
        with self._updating(entry) as trial_id:
            self._storage.set_trial_user_attr(trial_id, "heartbeat", time.time())
            return True
        return False

    def finish(self, entry: int, state: State, score: float | None = None, **attrs: Any) -> None:
        """Record how an attempt ended."""
        with self._updating(entry) as trial_id:
            for name, value in {**attrs, "state": state}.items():
                self._storage.set_trial_user_attr(trial_id, name, value)
            scores = None if score is None else [score]
            self._storage.set_trial_state_values(trial_id, OPTUNA_STATES[state], scores)

    def _open_study(self) -> None:
        try:
            self._study = self._storage.get_study_id_from_name(self.name)
        except KeyError:
            with suppress(DuplicatedStudyError):  # another process was quicker
                self._storage.create_new_study([self._direction], self.name)
            self._study = self._storage.get_study_id_from_name(self.name)

    @contextmanager
    def _updating(self, entry: int) -> Iterator[int]:
        """Yield an entry's Optuna id for an update, which is skipped if the entry is finished."""
        with self._reporting_errors(), suppress(UpdateFinishedTrialError):
            yield self._storage.get_trial_id_from_study_id_trial_number(self._study, entry)

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except FolderLost:
            raise
        except Exception as error:  # each database has its own exception types
            raise StorageError(f"the sweep's storage {self.location}: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    while error.__cause__:  # Optuna and SQLAlchemy each wrap the driver's error
        error = error.__cause__
    if isinstance(error, ImportError):
        return f"{error}; install the database's driver"
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return str(text).partition("\n")[0][:300]


def _open_database(url: str) -> BaseStorage:
    for pause in (0.3, 1.0):  # retry, since two processes may be creating the tables at once
        try:
            return RDBStorage(url)
        except ImportError:
            raise
        except Exception:
            time.sleep(pause)
    return RDBStorage(url)


def _open_journal(location: str) -> BaseStorage:
    """Open a journal file, and repair any write that a full disk or a kill has cut short."""
    path = Path(location).expanduser().absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(0)
        start = file.read(len(_RECORD_START))
    if start.startswith(b"SQLite"):
        raise UserError(f"a database is named by a URL: sqlite:///{location}")
    if not _RECORD_START.startswith(start):
        raise UserError("this file is not an Optuna journal")
    lock, contents = _RepairingLock(path), path.read_bytes()
    if complete_records(contents) != contents:
        lock.acquire(is_damaged=True)
        lock.release()
    return JournalStorage(JournalFileBackend(str(path), lock))


def complete_records(journal: bytes) -> bytes:
    """Remove half-written records from a journal. Each complete record keeps its offset."""
    lines = []
    for line in journal.split(b"\n")[:-1]:
        if (start := line.rfind(_RECORD_START)) > 0:
            try:
                json.loads(line)
            except ValueError:  # a record was appended to half of another: blank that half
                line = b" " * start + line[start:]
        lines.append(line + b"\n")
    return b"".join(lines)


class _RepairingLock(JournalFileOpenLock):
    """The journal's write lock. Acquiring it removes any half-written record before a write."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._journal = path

    def acquire(self, is_damaged: bool = False) -> bool:
        check_may_write(self._journal)
        super().acquire()
        try:
            with self._journal.open("r+b") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
                if is_damaged or file.read() != b"\n":
                    file.seek(0)
                    file.write(complete_records(self._journal.read_bytes()))
                    file.truncate()
        except BaseException:
            self.release()
            raise
        return True
