"""The Optuna study that holds a sweep, in a journal file or in a database."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.storages import BaseStorage, RDBStorage
from optuna.study import StudyDirection

from runner.errors import FolderLost, UserError
from runner.sweeps.journal import open_journal
from runner.sweeps.vetting import Goal


class StorageError(UserError):
    """The storage cannot be read or written, for now or for good."""


class Study:
    """`with study.opened() as (storage, number)` turns any failure into one line.

    Args:
        place: A database's URL, or the path of a journal.
        name: The study's, among those in the storage.
    """

    def __init__(self, place: str, name: str, goal: Goal) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.name = name
        self._shown = re.sub(r"(?<=://)([^/:@]*):.*@|(?<=password=)[^&]*", r"\1***@", place)
        self._direction = direction_of(goal)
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


def direction_of(goal: Goal) -> StudyDirection:
    return StudyDirection.MAXIMIZE if goal.higher_is_better else StudyDirection.MINIMIZE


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
