"""The Optuna study that holds a sweep, in a journal file or in a database."""

import json
import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.distributions import FloatDistribution
from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial

from runner.errors import FolderLost, UserError
from runner.storage.files import check_may_write
from runner.sweeps.axes import key_of
from runner.sweeps.heartbeat import Heartbeat
from runner.sweeps.preflight import Objective
from runner.sweeps.space import Values


class StorageError(UserError):
    """The storage cannot be read or written, for now or for good."""


class Study:
    """`with study.opened() as (storage, number)` turns any failure into one line.

    Args:
        place: A database's URL, or the path of a journal.
        name: The study's, among those in the storage.
    """

    def __init__(self, place: str, name: str, objective: Objective) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.name = name
        self._shown = re.sub(r"(?<=://)([^/:@]*):.*@|(?<=password=)[^&]*", r"\1***@", place)
        self._direction = direction_of(objective)
        with self._reporting():
            self._storage = _database(place) if "://" in place else open_journal(place)
            self._join()

    def __str__(self) -> str:
        return self._shown

    @contextmanager
    def opened(self) -> Iterator[tuple[BaseStorage, int]]:
        with self._reporting():
            yield self._storage, self._id

    def start_anew(self) -> None:
        with self._reporting():
            self._storage.delete_study(self._id)
            self._join()

    def _join(self) -> None:
        try:
            self._id = self._storage.get_study_id_from_name(self.name)
        except KeyError:
            try:
                self._id = self._storage.create_new_study([self._direction], self.name)
            except optuna.exceptions.DuplicatedStudyError:  # another process was quicker
                self._id = self._storage.get_study_id_from_name(self.name)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (StorageError, FolderLost):
            raise
        except Exception as error:  # each database has its own
            raise StorageError(f"the sweep's storage {self}: {_cause(error)}") from error


def direction_of(objective: Objective) -> StudyDirection:
    return StudyDirection.MAXIMIZE if objective.higher_is_better else StudyDirection.MINIMIZE


def _cause(error: BaseException) -> str:
    while error.__cause__:  # Optuna and SQLAlchemy each wrap the driver's
        error = error.__cause__
    if isinstance(error, ImportError):
        return f"{error}; install the database's driver"
    text: Any = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return str(text).partition("\n")[0][:300]


def _database(url: str) -> BaseStorage:
    for pause in (0.3, 1.0):  # two processes may both be making its tables
        try:
            return RDBStorage(url)
        except ImportError:
            raise
        except Exception:
            time.sleep(pause)
    return RDBStorage(url)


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


#: "stopped" is a trial that was left unfinished, for any process to go on with.
State = Literal["running", "stopped", "done", "pruned", "failed"]

_STATES: dict[State, TrialState] = {
    "running": TrialState.RUNNING,
    "done": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "stopped": TrialState.FAIL,
}


@dataclass(frozen=True)
class Trial:
    """A set of values, as its latest attempt has left it.

    Args:
        number: Its place in the order of first claims, from 1.
        token: Tells it from the trials of any other sweep.
        entry: The number of that attempt in the study.
        reports: Its validation scores so far, by epoch.
        notes: The attempt's `owner` and `heartbeat`; then its `outcome`, or its `cause`.
    """

    number: int
    values: Values
    state: State
    score: float | None = None
    token: str = ""
    attempt: int = 0
    entry: int = 0
    reports: Mapping[int, float] = field(default_factory=dict)
    notes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"trial-{self.number:03d}"

    @property
    def is_over(self) -> bool:
        return self.state in ("done", "pruned", "failed")


class TrialStore:
    def __init__(self, study: Study, presence: Heartbeat) -> None:
        self._study, self._presence = study, presence

    def trials(self) -> list[Trial]:
        with self._study.opened() as (storage, study):
            entries = storage.get_all_trials(study, deepcopy=False)
        found: dict[str, Trial] = {}
        for entry in (entry for entry in entries if "token" in entry.user_attrs):
            key = key_of(entry.user_attrs["values"])
            if (earlier := found.get(key)) is None:
                found[key] = _trial(len(found) + 1, entry.user_attrs["token"], entry)
            elif entry.user_attrs["attempt"] > earlier.attempt:
                found[key] = _trial(earlier.number, earlier.token, entry)
        return list(found.values())

    def is_abandoned(self, trial: Trial) -> bool:
        if trial.state != "running" or self._presence.vouches_for(trial.notes):
            return False
        # Looked at again, since its process may have recorded it and ended in between.
        now = self.trials()[trial.number - 1]
        return (now.entry, now.state) == (trial.entry, "running")

    def claim(self, values: Values, earlier: Trial | None = None) -> Trial | None:
        """A new trial, or another attempt at an `earlier` one. None if another process has it."""
        token = uuid.uuid4().hex
        notes = {"values": dict(values), "attempt": earlier.attempt + 1 if earlier else 0}
        notes |= {"token": token, "owner": self._presence.owner, "heartbeat": time.time()}
        # For Optuna's own tools. It refuses a list of choices that changes, so those are left out.
        numbers = {
            f: float(v) for f, v in values.items() if type(v) in (int, float) and abs(v) < 1e300
        }
        template = create_trial(
            state=TrialState.RUNNING,
            params=numbers,
            distributions={flag: FloatDistribution(v, v) for flag, v in numbers.items()},
            user_attrs=notes,
            intermediate_values=dict(earlier.reports) if earlier else {},
        )
        with self._study.opened() as (storage, study):
            entry = storage.get_trial_number_from_id(storage.create_new_trial(study, template))
        won = next((trial for trial in self.trials() if trial.entry == entry), None)
        if not won:
            self._close(entry, "stopped", None, {"cause": "another process was quicker"})
        elif earlier and earlier.state == "running":
            self._close(earlier.entry, "stopped", None, {"cause": "its process was gone"})
        return won

    def report(self, trial: Trial, epoch: int, score: float) -> None:
        with self._study.opened() as (storage, study), suppress(UpdateFinishedTrialError):
            entry = storage.get_trial_id_from_study_id_trial_number(study, trial.entry)
            storage.set_trial_intermediate_value(entry, epoch, score)

    def keep(self, trial: Trial) -> bool:
        """Show that it is alive. False if another process has given up waiting and has taken it."""
        with self._study.opened() as (storage, study), suppress(UpdateFinishedTrialError):
            entry = storage.get_trial_id_from_study_id_trial_number(study, trial.entry)
            storage.set_trial_user_attr(entry, "heartbeat", time.time())
            return True
        return False

    def finish(self, trial: Trial, state: State, score: float | None = None, **notes: Any) -> None:
        self._close(trial.entry, state, score, notes)

    def _close(self, number: int, state: State, score: float | None, notes: Values) -> None:
        with self._study.opened() as (storage, study), suppress(UpdateFinishedTrialError):
            entry = storage.get_trial_id_from_study_id_trial_number(study, number)
            for name, note in {**notes, "state": state}.items():
                storage.set_trial_user_attr(entry, name, note)
            storage.set_trial_state_values(
                entry, _STATES[state], None if score is None else [score]
            )


def _trial(number: int, token: str, entry: FrozenTrial) -> Trial:
    notes = entry.user_attrs
    state: State = notes.get("state", "failed") if entry.state.is_finished() else "running"
    return Trial(
        number,
        notes["values"],
        state,
        entry.value,
        token,
        notes["attempt"],
        entry.number,
        entry.intermediate_values,
        notes,
    )
