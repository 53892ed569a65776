"""What a tracker has yet to receive. It waits on disk, so it survives an outage and a kill."""

import hashlib
import json
import math
import shutil
import threading
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from runner.callbacks.records import parse_row
from runner.errors import UserError
from runner.samples import Phase
from runner.storage.files import atomic_write, write_text

_FORMAT = 1
_ROWS_AT_ONCE, _MAX_ATTEMPTS = 1000, 3


@dataclass(frozen=True)
class Point:
    """One value of a curve."""

    name: str
    step: int
    value: float


@dataclass(frozen=True)
class Arrays:
    """An image, as `values["image"]`, or a histogram's `counts` and `edges`."""

    name: str
    step: int
    values: dict[str, np.ndarray]


def tracked_name(phase: str, name: str) -> str:
    """Name a value for a tracker, which has no folders. Only training's names stay as they are."""
    return name if phase == Phase.TRAINING else f"{phase}/{name}"


class Outbox:
    """Reads new scalars from metrics.jsonl, and keeps images and histograms until they are sent.

    Attributes:
        run_id: The name of the tracked run, which a resumed run reads from tracked-<tracker>.json.
        last_steps: The last step that the tracker has of each name. Earlier ones are not sent.
        status: How the training has ended, as far as is known.
    """

    def __init__(self, folder: Path, tracker: str) -> None:
        self._metrics, self._position = folder / "metrics.jsonl", 0
        self._state_file, self._arrays = state_file(folder, tracker), folder / f".unsent-{tracker}"
        self.run_id, self.last_steps = uuid.uuid4().hex[:16], dict[str, int]()
        self.status, self._saving = "stopped", threading.Lock()
        self._attempts: Counter[Path] = Counter()
        if self._state_file.exists():
            self._read_state()
        else:
            shutil.rmtree(self._arrays, ignore_errors=True)  # an earlier run's
            self.save_state()

    def _read_state(self) -> None:
        try:
            state = json.loads(self._state_file.read_bytes())
            self.run_id, self.status = state["id"], state["status"]
            self.last_steps = {name: int(step) for name, step in state["last_steps"].items()}
            is_valid = state["format"] == _FORMAT and self.run_id.isalnum()
            is_valid &= self.status in ("finished", "stopped", "failed")
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            is_valid = False
        if not is_valid:
            raise UserError(f"{self._state_file} is damaged; delete it to start a new tracked run")

    def save_state(self) -> None:
        with self._saving:  # Both the training thread and the sending thread do this.
            state = {"id": self.run_id, "status": self.status, "last_steps": {**self.last_steps}}
            write_text(self._state_file, json.dumps({"format": _FORMAT, **state}) + "\n")

    def rewind(self) -> None:
        """Read metrics.jsonl from its start again, after a failed attempt to send."""
        self._position = 0

    def new_points(self) -> Iterator[list[Point]]:
        """Yield the unsent scalars in batches. Asking for the next marks the last as sent."""
        while lines := self._read_lines():
            points, steps = [], dict(self.last_steps)
            for row in filter(None, map(parse_row, lines)):
                phase, step = row.pop("phase"), row.pop("step")
                for label, value in row.items():
                    if step > steps.get(name := tracked_name(phase, label), -1):
                        steps[name] = step
                        points.append(Point(name, step, math.nan if value is None else value))
            if points:
                yield points
                self.last_steps = steps
                self.save_state()

    def _read_lines(self) -> list[bytes]:
        if not self._metrics.exists():
            return []
        with self._metrics.open("rb") as file:
            file.seek(self._position)
            lines = [line for line in islice(file, _ROWS_AT_ONCE) if line.endswith(b"\n")]
        self._position += sum(map(len, lines))
        return lines

    def add_arrays(self, name: str, step: int, **arrays: Any) -> None:
        """Keep an image or a histogram until it is sent."""
        digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]
        with atomic_write(self._arrays / f"{step:012d}-{digest}.npz") as file:
            np.savez(file, name=name, step=step, **arrays)

    def new_arrays(self, at_once: int) -> Iterator[list[Arrays]]:
        """Yield the unsent arrays in batches. Asking for the next marks the last as sent."""
        paths = self._arrays.glob("[0-9]*.npz")
        # One that keeps failing goes last, so that it does not hold the others up.
        waiting = sorted(paths, key=lambda path: (self._attempts[path] >= _MAX_ATTEMPTS, path))
        for batch in (
            waiting[start : start + at_once] for start in range(0, len(waiting), at_once)
        ):
            self._attempts.update(batch)
            read = map(_read_arrays, batch)
            if unsent := [each for each in read if each.step > self.last_steps.get(each.name, -1)]:
                yield unsent
                self.last_steps |= {each.name: each.step for each in unsent}
                self.save_state()
            for path in batch:
                path.unlink()
                del self._attempts[path]

    def remove_empty_folder(self) -> None:
        if self._arrays.is_dir() and not any(self._arrays.iterdir()):
            self._arrays.rmdir()


def _read_arrays(path: Path) -> Arrays:
    with np.load(path) as contents:
        values = dict(contents)
    return Arrays(str(values.pop("name")), int(values.pop("step")), values)


def state_file(folder: Path, tracker: str) -> Path:
    return folder / f"tracked-{tracker}.json"
