"""`Tracker`: sends a run from a thread, so that a slow or absent server never holds training up."""

import json
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np

from runner.callbacks.base import Callback, RunInfo
from runner.callbacks.logger import bin_edges
from runner.checkpoint.restore_config import as_command, importing_flags
from runner.components.values import between
from runner.console import notice, warn
from runner.errors import Interrupted, UserError
from runner.samples import Phase
from runner.trackers.outbox import Outbox, Point, state_file, tracked_name

Seconds = Annotated[float, between(0, 86_400)]
_START_SECONDS, _POLL_SECONDS, _MAX_RETRY_SECONDS = 3.0, 1.0, 60.0


class Tracker(Callback, ABC):
    """The part that all trackers share. A subclass connects and sends in a separate thread."""

    #: The tracker's name in messages, and in file names.
    title: ClassVar[str]
    key: ClassVar[str]
    #: How many images and histograms are sent before each `wait_until_stored`.
    arrays_at_once: ClassVar[int] = 1

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._thread: threading.Thread | None = None
        self._has_tried, self._closing = threading.Event(), threading.Event()
        self._messages: deque[tuple[Callable[[str], None], str]] = deque()
        self._result: Mapping[str, Any] = {}
        self._waiting_since: float | None = None
        self._is_connected = self._is_failing = self._is_abandoned = self._is_complete = False
        self._location = ""

    def prepare(self) -> None:
        """Start any subprocess, before the sending thread does its work.

        That thread must start none: a data worker that forks at the same moment inherits the pipe
        which `Popen` waits on, and the thread would hang until the worker ends.
        """

    @abstractmethod
    def connect(self) -> str:
        """Open or create the run `self.outbox.run_id`, and send the config. Return where it is."""

    @abstractmethod
    def send_points(self, points: Sequence[Point]) -> None: ...

    @abstractmethod
    def send_image(self, name: str, step: int, image: np.ndarray) -> None: ...

    def send_histogram(self, name: str, step: int, counts: np.ndarray, edges: np.ndarray) -> None:
        """Send a histogram, if the tracker can show one."""

    def wait_until_stored(self) -> None:
        """Wait until what was sent would survive a kill, if the client holds data back."""

    @abstractmethod
    def finish(self, scores: Sequence[Point], status: str) -> None:
        """Send the final scores, and end the run as "finished", "stopped" or "failed"."""

    # The events, in the training thread.

    def run_started(self, run: RunInfo) -> None:
        if not run.is_main_process or run.flags["profile"]:
            return
        self.run, self._result, self._root = run, run.scores, run.flags["save"]
        self._callers_error = sys.exception()  # set if `runner.run` is called in an except block
        self.adds_to_training = (
            _evaluates_own_weights(run) and state_file(self._root, self.key).exists()
        )
        self.folder = self._root if self.adds_to_training else run.folder
        self.outbox = Outbox(self.folder, self.key)
        self._set_status("stopped")  # which stands if the run is killed
        with suppress(Exception):  # `connect` will fail likewise, and warn.
            self.prepare()
        self._thread = threading.Thread(target=self._send_until_closed, name=self.key, daemon=True)
        self._thread.start()
        # A client imports modules and runs programs at first. Let it, before data workers fork.
        self._has_tried.wait(min(self._timeout, _START_SECONDS))
        self._print_messages()

    def batch_finished(self, *_: Any) -> None:
        self._print_messages()
        since = self._waiting_since
        if since and time.monotonic() > since + self._timeout:
            warn(f"{self.title} is slow to answer; the run goes on, and its logs are sent later")

    def image_logged(self, phase: str, step: int, name: str, image: np.ndarray) -> None:
        if self._thread:
            self.outbox.add_arrays(self._array_name(phase, name), step, image=image)

    def histogram_logged(self, phase: str, step: int, name: str, values: np.ndarray) -> None:
        if self._thread:
            counts, edges = np.histogram(values.astype(float), bin_edges(values, 64))
            self.outbox.add_arrays(self._array_name(phase, name), step, counts=counts, edges=edges)

    def _array_name(self, phase: str, name: str) -> str:
        if not name.startswith(f"{phase} "):  # A preview has its phase in its name.
            name = tracked_name(phase, name)
        return f"{self.run.folder.name}/{name}" if self.adds_to_training else name

    def scored(self, result: Mapping[str, Any]) -> None:
        self._result = result

    def close(self) -> None:
        if not self._thread:
            return
        error = None if sys.exception() is self._callers_error else sys.exception()
        is_stopped = isinstance(error, Interrupted | KeyboardInterrupt)
        self._set_status("finished" if error is None else "stopped" if is_stopped else "failed")
        self._closing.set()
        try:
            self._thread.join(0 if isinstance(error, KeyboardInterrupt) else self._timeout)
        finally:
            self._is_abandoned = True
        self._print_messages()
        if not self._is_complete:
            advice = f"; everything is in {self.folder}"
            # The resume of a finished run validates, and only then starts its callbacks.
            can_resume = {Phase.TRAINING, Phase.VALIDATION} <= {*self.run.phases}
            if can_resume and not self.run.flags["no_checkpoints"]:
                flags = {"resume": [str(self._root)], **importing_flags(self.run.config, {})}
                advice = f"; `{as_command(flags)}` sends the rest"
            warn(f"{self.title} has not received all of the run{advice}")

    def _set_status(self, status: str) -> None:
        if not self.adds_to_training:  # An evaluation does not change how the training has ended.
            self.outbox.status = status
            with suppress(UserError):  # A full disk must not hide the error that ended the run.
                self.outbox.save_state()

    def _print_messages(self) -> None:
        while self._messages:
            show, text = self._messages.popleft()
            show(text)

    # The sending thread.

    def _send_until_closed(self) -> None:
        pause = 0.0 if self._attempt(lambda: None) else _POLL_SECONDS
        self._has_tried.set()
        while not self._closing.wait(pause):
            is_sent = self._attempt(self._send_scalars) and self._attempt(self._send_arrays)
            self._is_failing &= not is_sent
            pause = _POLL_SECONDS if is_sent else min(2 * pause + 1, _MAX_RETRY_SECONDS)
        if self._attempt(self._send_scalars):
            has_arrays = self._attempt(self._send_arrays)  # Their storage may be down alone.
            self._is_complete = self._attempt(self._send_end) and has_arrays

    def _attempt(self, send: Callable[[], None]) -> bool:
        self._waiting_since = time.monotonic()
        try:
            if not self._is_connected and not self._is_abandoned:
                self._open()
            if not self._is_abandoned:
                send()
            return not self._is_abandoned
        except Exception as error:  # A client library may raise anything.
            self._is_connected = False
            if not self._is_failing:
                self._is_failing = True
                self._messages.append((warn, self._describe_failure(error)))
            return False
        finally:
            self._waiting_since = None

    def _describe_failure(self, error: BaseException) -> str:
        while error.__cause__ or error.__context__:  # The first error names the cause.
            error = error.__cause__ or error.__context__ or error
        cause = " ".join(str(error).split()) or type(error).__name__
        return f"cannot send to {self.title} ({cause:.200}); the run goes on, and will try again"

    def _open(self) -> None:
        location = self.connect()
        self.outbox.rewind()
        self._is_connected = True
        if location != self._location:
            self._location = location
            self._messages.append((notice, f"{self.title}: {location}"))

    def _send_scalars(self) -> None:
        for points in self.outbox.new_points():
            self._waiting_since = time.monotonic()
            self.send_points(points)
            self.wait_until_stored()
            if self._is_abandoned:  # The folder may be another run's by now, so note nothing in it.
                return

    def _send_arrays(self) -> None:
        for batch in self.outbox.new_arrays(self.arrays_at_once):
            self._waiting_since = time.monotonic()
            for each in batch:
                if "image" in each.values:
                    self.send_image(each.name, each.step, **each.values)
                else:
                    self.send_histogram(each.name, each.step, **each.values)
            self.wait_until_stored()
            if self._is_abandoned:
                return

    def _send_end(self) -> None:
        status, training, points = self.outbox.status, self._result, []
        if self.adds_to_training:  # The training's own scores may have been lost in an outage.
            points = _final_points(self.run.folder.name, self._result)
            training = json.loads((self.folder / "result.json").read_bytes())
        if status == "finished":
            points += _final_points("last", training)
        if status == "finished" and (self.adds_to_training or Phase.TRAINING in self.run.phases):
            points += _final_points("best", training.get("best") or {}, training.get("step"))
        self.finish(points, status)
        self.outbox.remove_empty_folder()


def _final_points(group: str, result: Mapping[str, Any], step: int | None = None) -> list[Point]:
    scores = {label: v for label, v in result.get("metrics", {}).items() if v is not None}
    return [Point(f"{group}/{label}", step or result["step"], v) for label, v in scores.items()]


def _evaluates_own_weights(run: RunInfo) -> bool:
    """Tell whether a run evaluates or infers in a training run's folder, with its weights."""
    root, source = run.flags["save"], run.config.get("resume") or run.config.get("weights")
    is_own = isinstance(source, str) and Path(source).resolve().parent == root.resolve()
    return run.folder != root and is_own
