"""The sweep's loop: claim a trial, start it, follow it, record how it has ended."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, cast

from colorama import Fore
from setproctitle import setproctitle

from runner.callbacks.screen import format_scores
from runner.checkpoint.upload import upload_target
from runner.components.signature import parameters_of
from runner.config.config import COMMAND_LINE, Layer
from runner.config.files import default_folder, with_config_files
from runner.config.options import DEVICE_CHOICE, Options
from runner.config.resolve import resolve_options, upload_in
from runner.console import console, notice, warn
from runner.errors import Interrupted, RunStopped, UserError
from runner.runtime.signals import StopRequest, deferred_signals
from runner.sweeps.axes import Axis, Range, parse_axis
from runner.sweeps.backup import JOURNAL, Backup
from runner.sweeps.definition import agree_on, agree_on_files, agree_on_keeping, definition_of
from runner.sweeps.heartbeat import SECONDS_BETWEEN_HEARTBEATS, SECONDS_OF_SILENCE, Heartbeat
from runner.sweeps.options import Method, SweepOptions
from runner.sweeps.preflight import Objective, described, preflight
from runner.sweeps.process import OUTPUT, Job, Seat, TrialProcess, mark_in, seats_for, wait_for_any
from runner.sweeps.results import Results
from runner.sweeps.retention import Retention
from runner.sweeps.runs import read_run
from runner.sweeps.samplers import Evolution, Sampler, should_prune, usual_method
from runner.sweeps.space import Space, without_bare_resume
from runner.sweeps.store import State, StorageError, Study, Trial, TrialStore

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
    objective: Objective
    sampler: Sampler
    store: TrialStore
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
            self._to_retry = {t.entry for t in self.store.trials() if t.state == "failed"}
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
            trials = self.store.trials()
            earlier = next((t for t in trials if t.number <= most and self._is_due(t)), None)
            if not earlier and len(trials) >= most:
                return None
            values = earlier.values if earlier else self.sampler.propose(trials)
            if values is None:
                return None
            trial = self.store.claim(values, earlier)
            if trial and trial.number <= most:
                return trial
            if trial:  # another process has taken the last place in the meantime
                self.store.finish(trial, "stopped", is_spare=True)

    def _is_due(self, trial: Trial) -> bool:
        if trial.number in self._had or not self.space.holds(trial.values):
            return False
        if trial.state == "failed":
            return trial.entry in self._to_retry
        return trial.state == "stopped" or self.store.is_abandoned(trial)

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
            self.store.report(running.trial, epoch, score)
            if self.options.prune:
                trials = self.store.trials()
                may_go_on = not should_prune(
                    running.reports, trials, self.objective, self.options.prune
                )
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
                if not (running.is_lost or self.store.keep(running.trial)):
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
        self.store.finish(trial, state, score, **notes, **{"cause": cause} if cause else {})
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
        name = self.objective.name or run.main
        score = run.scores.get(name or "")
        if score is None:
            raise UserError(f"it has no finite {name or 'score'}")
        config = (folder / "config.yaml").read_text(encoding="utf-8")
        return score, {"outcome": asdict(run) | {"settings": {}}, "config": config}

    def _shown(self, score: float | None) -> str:
        return format_scores({self.objective.name or "loss": math.nan if score is None else score})

    def _let_go(self) -> None:
        """After an error. The claims lapse with this process, and the trials save."""
        while alive := [r.process for r in self._running.values() if r.process.is_alive]:
            for process in alive:
                process.ask_to_stop()
                for _ in process.reports():
                    process.answer(True)
            wait_for_any(alive, seconds=1)


_USUAL_TRIALS = 20
#: The flags of a run that the sweep reads for itself.
_SHARED = ("save", "config", "print_config", *DEVICE_CHOICE)


def launch(options: SweepOptions, flags: Mapping[str, Any]) -> None:
    """`flags` are those of the runs, as typed."""
    if "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("a sweep starts its own processes; leave torchrun out, and see --parallel")
    axes = [*map(parse_axis, options.vary)]
    layers = with_config_files([Layer(COMMAND_LINE, flags)])
    shared = resolve_options([layer.without(lambda f: f not in _SHARED) for layer in layers])
    if shared.print_config:
        raise UserError("--print_config is for one run; leave out `sweep` and --vary")
    folder = _folder(layers, shared)
    nowhere = folder / "trial-NNN"
    with console.muted(but_warnings=True):
        space = Space(layers, axes, nowhere)
        method = options.sampler or usual_method(space.axes)
        _warn_of_idle_flags(options, method, space.axes)
        objective = preflight(space, nowhere)
    evolution = Evolution(
        options.evolve_parent,
        options.evolve_parents,
        options.evolve_probability,
        options.evolve_sigma,
    )
    sampler = Sampler(space, objective, method, options.sampler_seed, evolution)
    most = options.trials or (None if method == "grid" else _USUAL_TRIALS)
    seats = seats_for(shared, options.parallel, options.trial_gpus)
    url = upload_in(layers)
    upload = upload_target(url, folder) if url else None
    count = min(filter(None, (most, len(sampler.grid or ()))))
    notice(
        f"Sweep for {objective}: {method}, {count:,} trial{'s' * (count != 1)}, "
        f"{len(seats)} at a time, in {folder}"
    )

    presence = Heartbeat(folder)
    with presence.shown():
        backup = Backup(folder, upload) if upload else None
        study, store = _join(options, folder, space, objective, presence, backup)
        console.log_to(folder / "log.txt")
        setproctitle(str(folder))
        if done := sum(trial.is_over for trial in store.trials()):
            notice(f"Going on after {done:,} finished trial{'s' * (done != 1)}")
        retention = Retention(folder, upload, agree_on_keeping(options.keep, study))
        results = Results(folder, space, objective, store, retention, upload)
        sweep = Sweep(options, space, objective, sampler, store, results, seats, most, backup)
        stopped_by = sweep.run()
    trials = results.update() if stopped_by else results.conclude()
    if backup:
        backup.finish()
    if stopped_by:
        raise Interrupted("stopped; the same command goes on with the sweep", 128 + stopped_by)
    _say_what_is_left(trials, space)


def _join(
    options: SweepOptions,
    folder: Path,
    space: Space,
    objective: Objective,
    presence: Heartbeat,
    backup: Backup | None,
) -> tuple[Study, TrialStore]:
    """The sweep's study, which is new or agrees with this command."""
    is_restored = bool(backup and not options.storage and backup.restore_journal())
    other = "--study and --save" if options.storage else "--upload" if is_restored else "--save"
    try:
        study = Study(options.storage or str(folder / JOURNAL), options.study, objective)
        store, definition = (
            TrialStore(study, presence),
            definition_of(space, objective, options.trial_gpus),
        )
        _refuse_other_trials(folder, store)
        agree_on(definition, study, store, f"name another {other}")
        agree_on_files(space, study, store)
    except UserError:
        if is_restored:
            (folder / JOURNAL).unlink()
        raise
    return study, store


def _refuse_other_trials(folder: Path, store: TrialStore) -> None:
    marks = [*map(mark_in, folder.glob("trial-*"))]  # first, since other processes add trials
    finished = {mark.get("token") for mark in marks if mark.get("has_finished")}
    if finished - {trial.token for trial in store.trials()}:
        raise UserError(f"--save {folder}: it holds the trials of another sweep; name another")


def _folder(layers: list[Layer], shared: Options) -> Path:
    folder = shared.save
    if not any("save" in layer.values for layer in layers):
        folder = default_folder([*shared.config, "sweep"])
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--save {folder}: this is a file, not a folder")
    if (folder / "args.txt").exists():
        raise UserError(f"--save {folder}: it holds a run; name a folder of the sweep's own")
    return folder


def _warn_of_idle_flags(options: SweepOptions, method: Method, axes: list[Axis]) -> None:
    given = [
        f"--{flag}"
        for flag, parameter in parameters_of(SweepOptions).items()
        if flag.startswith("evolve_") and getattr(options, flag) != parameter.default
    ]
    given += [f"the gain of {a.flag}" for a in axes if isinstance(a, Range) and a.gain != 1]
    if given and method != "evolve":
        warn(f"{given[0]} has no effect without --sampler evolve")


def _say_what_is_left(trials: list[Trial], space: Space) -> None:
    states = [trial.state for trial in trials if space.holds(trial.values)]
    if running := states.count("running"):
        notice(
            f"{running:,} still running in other processes, which will complete the results. If "
            f"one is gone, this command takes over after {SECONDS_OF_SILENCE // 60} minutes"
        )
    if stopped := states.count("stopped"):
        notice(f"{stopped:,} unfinished; the same command goes on")
    if states and {*states} == {"failed"}:
        raise RunStopped(
            "every trial has failed; once the cause is mended, --retry runs them again"
        )
    if failed := states.count("failed"):
        notice(f"{failed:,} failed, for the causes in trials.csv; --retry runs them again")
