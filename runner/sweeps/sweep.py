"""The sweep's loop: claim a trial, start it, follow it, record how it has ended."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, cast

from colorama import Fore

from runner.callbacks.screen import format_scores
from runner.config.config import COMMAND_LINE, Layer
from runner.config.options import DEVICE_CHOICE
from runner.console import console, notice, warn
from runner.errors import UserError
from runner.runtime.signals import StopRequest, deferred_signals
from runner.sweeps.backup import Backup
from runner.sweeps.ledger import Ledger, State, Trial
from runner.sweeps.options import SweepOptions
from runner.sweeps.presence import SECONDS_BETWEEN_HEARTBEATS
from runner.sweeps.processes import Seat, TrialProcess, wait_for_any
from runner.sweeps.results import Results
from runner.sweeps.runs import read_run
from runner.sweeps.sampling import Sampler, is_hopeless
from runner.sweeps.space import Space, without_bare_resume
from runner.sweeps.storage import StorageError
from runner.sweeps.trial import OUTPUT, Job
from runner.sweeps.vetting import Goal, described

_SECONDS_BETWEEN_LINES = 30


@dataclass
class _Running:
    trial: Trial
    process: TrialProcess
    reports: dict[int, float]
    started: float = field(default_factory=time.monotonic)
    last_line: float = field(default_factory=time.monotonic)
    is_lost: bool = False


@dataclass
class Sweep:
    """One process's part in a sweep.

    Args:
        most: The number of the last trial, over all processes and commands.
    """

    options: SweepOptions
    space: Space
    goal: Goal
    sampler: Sampler
    ledger: Ledger
    results: Results
    seats: Sequence[Seat]
    most: int | None
    backup: Backup | None
    _running: dict[int, _Running] = field(default_factory=dict)
    _had: set[int] = field(default_factory=set)
    _to_retry: set[int] = field(default_factory=set)

    def run(self) -> int | None:
        """Until nothing is left to claim. Returns the signal that stopped it before that."""
        if self.options.retry:
            self._to_retry = {t.entry for t in self.ledger.trials() if t.state == "failed"}
        with deferred_signals() as stop:
            try:
                self._loop(stop)
            except KeyboardInterrupt:
                for running in self._running.values():
                    running.process.kill()
                raise
            finally:
                self._let_go()
        return stop.signal_number

    def _loop(self, stop: StopRequest) -> None:
        heartbeat, has_room, has_beaten = time.monotonic(), True, False
        while True:
            if has_room:
                self._fill_seats(stop)
            if self.backup:
                self.backup.keep_up(has_changed=has_room or has_beaten)
            if not self._running:
                return
            if stop.signal_number:
                warn("stopping; the trials save first")
                for running in self._running.values():
                    running.process.ask_to_stop()
            wait_for_any([running.process for running in self._running.values()], seconds=1)
            has_room = False
            for seat, running in list(self._running.items()):
                is_over = not running.process.is_alive  # asked first, so that no report is missed
                for epoch, score in running.process.reports():
                    self._scored(running, epoch, score)
                if is_over:
                    self._record(self._running.pop(seat))
                    has_room = True
            if has_beaten := time.monotonic() > heartbeat + SECONDS_BETWEEN_HEARTBEATS:
                heartbeat = time.monotonic()
                self._keep_claims()

    def _fill_seats(self, stop: StopRequest) -> None:
        for seat in (seat for seat in range(len(self.seats)) if seat not in self._running):
            trial = None if stop.signal_number else self._claim()
            if trial is None:
                return
            self._had.add(trial.number)
            count = self.most or (len(self.sampler.grid or ()) or None)
            place = f" of {count}" if count and trial.number <= count else ""
            again = ", again" * bool(trial.attempt)
            notice(f"Trial {trial.number}{place}{again}: {described(trial.values)}")
            process = TrialProcess(self._job(trial, self.seats[seat]))
            self._running[seat] = _Running(trial, process, dict(trial.reports))

    def _claim(self) -> Trial | None:
        """An unfinished trial, or else a new one."""
        most = self.most or math.inf
        while True:
            trials = self.ledger.trials()
            earlier = next((t for t in trials if t.number <= most and self._is_due(t)), None)
            if not earlier and len(trials) >= most:
                return None
            values = earlier.values if earlier else self.sampler.propose(trials)
            if values is None:
                return None
            trial = self.ledger.claim(values, earlier)
            if trial and trial.number <= most:
                return trial
            if trial:  # another process has taken the last place in the meantime
                self.ledger.finish(trial, "stopped", is_spare=True)

    def _is_due(self, trial: Trial) -> bool:
        if trial.number in self._had or not self.space.holds(trial.values):
            return False
        if trial.state == "failed":
            return trial.entry in self._to_retry
        return trial.state == "stopped" or self.ledger.is_abandoned(trial)

    def _job(self, trial: Trial, seat: Seat) -> Job:
        layers = without_bare_resume(self.space.layers(trial.values))
        own: dict[str, Any] = {"save": self.results.folder / trial.name}
        if self.results.upload:
            own["upload"] = (self.results.upload / trial.name).url
        if seat.gpus and not {*DEVICE_CHOICE} & {*trial.values}:
            layers = [layer.without(DEVICE_CHOICE.__contains__) for layer in layers]
            own["devices"] = seat.gpus
        layers.append(Layer(COMMAND_LINE, own))
        is_repeat, asks = trial.attempt > 0, bool(self.options.prune)
        return Job(layers, own["save"], trial.token, is_repeat, asks, seat.threads, {**os.environ})

    def _scored(self, running: _Running, epoch: int, score: float) -> None:
        # An earlier attempt may have come further than its checkpoint.
        running.reports = {e: s for e, s in running.reports.items() if e < epoch} | {epoch: score}
        may_go_on = True
        try:
            self.ledger.report(running.trial, epoch, score)
            if self.options.prune:
                trials = self.ledger.trials()
                may_go_on = not is_hopeless(running.reports, trials, self.goal, self.options.prune)
        except StorageError as error:
            warn(f"{error}; the trials go on")
        if self.options.prune:
            running.process.answer(may_go_on)
        if time.monotonic() > running.last_line + _SECONDS_BETWEEN_LINES:
            running.last_line = time.monotonic()
            notice(f"Trial {running.trial.number} at epoch {epoch}: {self._shown(score)}")

    def _keep_claims(self) -> None:
        try:
            for running in self._running.values():
                if not (running.is_lost or self.ledger.keep(running.trial)):
                    running.is_lost = True
                    running.process.ask_to_stop()
        except StorageError as error:
            warn(f"{error}; the trials go on")

    def _record(self, running: _Running) -> None:
        trial, folder = running.trial, self.results.folder / running.trial.name
        title = f"Trial {trial.number}"
        if running.is_lost:
            notice(f"{title} has been taken over by another process")
            return
        ending, cause = running.process.ending()
        state, score = cast(State, ending), None
        notes: dict[str, Any] = {}
        if state in ("done", "pruned"):
            try:
                score, notes = self._outcome(folder)
            except UserError as error:
                state, cause = ("failed", str(error)) if state == "done" else (state, cause)
        self.ledger.finish(trial, state, score, **notes, **{"cause": cause} if cause else {})
        if state == "done" and self.options.prune and len(running.reports) < 2:
            warn("--prune has nothing to act on with one validation; see --validation_frequency")
        took = f"{time.monotonic() - running.started:,.0f} s"
        if state == "failed":
            console.say(f"{title} failed: {cause}. See {folder / OUTPUT}", Fore.RED)
        elif state == "stopped":
            notice(f"{title} has stopped unfinished")
        elif state == "pruned":
            notice(f"{title} is pruned at epoch {max(running.reports)}, after {took}")
        else:
            is_best = self.results.ranked()[0].number == trial.number
            line = f"{title} is done in {took}: {self._shown(score)}"
            console.say(line + ", the best so far" * is_best, Fore.GREEN * is_best)
        self.results.update()

    def _outcome(self, folder: Path) -> tuple[float, dict[str, Any]]:
        """With all that the results need, since other machines may not see the folder."""
        run = read_run(folder, folder.name)
        name = self.goal.name or run.main
        score = run.scores.get(name or "")
        if score is None:
            raise UserError(f"it has no finite {name or 'score'}")
        config = (folder / "config.yaml").read_text(encoding="utf-8")
        return score, {"outcome": asdict(run) | {"settings": {}}, "config": config}

    def _shown(self, score: float | None) -> str:
        return format_scores({self.goal.name or "loss": math.nan if score is None else score})

    def _let_go(self) -> None:
        """After an error. The claims lapse with this process, and the trials save."""
        while alive := [r.process for r in self._running.values() if r.process.is_alive]:
            for process in alive:
                process.ask_to_stop()
                for _ in process.reports():
                    process.answer(True)
            wait_for_any(alive, seconds=1)
