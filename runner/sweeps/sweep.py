"""`runner sweep` from start to end: check the flags, open the store, run trials, show results."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from colorama import Fore
from setproctitle import setproctitle

from runner.callbacks.screen import format_scores
from runner.checkpoint.upload import upload_target
from runner.config.config import COMMAND_LINE, Layer
from runner.config.files import default_folder, with_config_files
from runner.config.options import DEVICE_CHOICE, Options
from runner.config.resolve import resolve_options, upload_in
from runner.console import console, notice, warn
from runner.errors import Interrupted, RunStopped, UserError, pluralize
from runner.runtime.signals import StopRequest, deferred_signals
from runner.sweeps.axes import Axis, Range, parse_axis
from runner.sweeps.backup import JOURNAL, Backup
from runner.sweeps.heartbeat import HEARTBEAT_SECONDS, TIMEOUT_SECONDS, Heartbeat
from runner.sweeps.options import SweepOptions
from runner.sweeps.preflight import check_definition, check_varied_files, preflight
from runner.sweeps.process import OUTPUT, Job, TrialProcess, assign_gpus, read_mark
from runner.sweeps.results import Results
from runner.sweeps.retention import Retention
from runner.sweeps.runs import format_values, read_run
from runner.sweeps.samplers import Sampler, should_prune
from runner.sweeps.space import Space
from runner.sweeps.store import StorageError, Trial, TrialStore

_DEFAULT_TRIALS = 20
_PROGRESS_SECONDS = 30
#: The flags of a run that the sweep itself also reads.
_SHARED_FLAGS = ("save", "config", "print_config", *DEVICE_CHOICE)


class _RunningTrial(TrialProcess):
    def __init__(self, trial: Trial, job: Job) -> None:
        super().__init__(job)
        self.trial, self.reports = trial, dict(trial.reports)
        self.started_at = self.last_shown_at = time.monotonic()
        self.is_taken_over = False


class Sweep:
    """Runs a sweep's trials from this process. The constructor only checks the flags."""

    def __init__(self, options: SweepOptions, run_flags: Mapping[str, Any]) -> None:
        if "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            raise UserError("a sweep starts its own processes; use --parallel, not torchrun")
        axes = [parse_axis(word) for word in options.vary]
        layers = with_config_files([Layer(COMMAND_LINE, run_flags)])
        shared = resolve_options(layers, only=_SHARED_FLAGS)
        if shared.print_config:
            raise UserError("--print_config is for one run; leave out `sweep` and --vary")
        self.options, self.folder = options, _sweep_folder(layers, shared)
        with console.muted(keep_warnings=True):
            self.space = Space(layers, axes, self.folder / "trial-NNN")
            self.objective = preflight(self.space)
        self.sampler = Sampler(self.space, self.objective, options)
        if self.sampler.method != "evolve":
            _warn_of_evolution_flags(options, axes)
        #: The highest trial number, over all processes and commands. A grid ends by itself.
        self.max_trials = options.trials or (math.inf if self.sampler.grid else _DEFAULT_TRIALS)
        self.worker_gpus = assign_gpus(shared, options.parallel, options.trial_gpus)
        url = upload_in(layers)
        self.upload = upload_target(url, self.folder) if url else None
        self.backup = Backup(self.folder, self.upload) if self.upload else None
        self._running: dict[int, _RunningTrial] = {}  # by index in `worker_gpus`
        self._started_numbers: set[int] = set()
        count = int(min(self.max_trials, len(self.sampler.grid) or math.inf))
        notice(
            f"Sweep for {self.objective}: {self.sampler.method}, {pluralize(count, 'trial')}, "
            f"{len(self.worker_gpus)} at a time, in {self.folder}"
        )

    def run(self) -> None:
        """Run trials until none is left to claim or a signal arrives, and write the results."""
        heartbeat = Heartbeat(self.folder)
        with heartbeat.running():
            self.store = self._open_store(heartbeat)
            console.log_to(self.folder / "log.txt")
            setproctitle(str(self.folder))
            trials = self.store.trials()
            if finished := sum(trial.state in ("done", "pruned", "failed") for trial in trials):
                notice(f"Going on after {pluralize(finished, 'finished trial')}")
            self._failed_earlier = {trial.entry for trial in trials if trial.state == "failed"}
            # --keep is stored, so that a later command without it deletes no kept checkpoint.
            if self.options.keep is not None:
                self.store.set_study_attr("runner keep", self.options.keep)
            retention = Retention(self.folder, self.upload, self.store.study_attr("runner keep", 1))
            self.results = Results(self.folder, self.space, self.objective, self.store, retention)
            with deferred_signals() as stop:
                try:
                    self._loop(stop)
                except KeyboardInterrupt:
                    for running in self._running.values():
                        running.process.kill()
                        running.process.join()
                    raise
                finally:
                    self._stop_trials()
        ranked = self.results.update()
        if not stop.signal_number:
            self.results.summarize(ranked)
        if self.backup:
            self.backup.finish()
        if stop.signal_number:
            raise Interrupted("stopped; repeat the command to resume", 128 + stop.signal_number)
        _report_unfinished([trial.state for trial in ranked if trial.values in self.space])

    def _open_store(self, heartbeat: Heartbeat) -> TrialStore:
        """Open the sweep's study, which must be new or match this command."""
        options, journal = self.options, self.folder / JOURNAL
        is_restored = bool(self.backup and not options.storage and self.backup.restore_journal())
        advice = "name another --upload" if is_restored else "name another --save"
        if options.storage:
            advice = "name another --study and --save"
        try:
            location = options.storage or str(journal)
            store = TrialStore(location, options.study, self.objective.higher_is_better, heartbeat)
            store.respell = self.space.respell
            # Read the folders before the store, since other processes may be adding trials.
            marks = [read_mark(folder) for folder in self.folder.glob("trial-*")]
            finished = {mark.get("token") for mark in marks if mark.get("has_finished")}
            if finished - {trial.token for trial in store.trials()}:
                raise UserError(f"--save {self.folder} holds trials of another sweep; name another")
            check_definition(store, self.space, self.objective, options.trial_gpus, advice)
            check_varied_files(store, self.space)
        except UserError:
            if is_restored:
                journal.unlink()
            raise
        return store

    def _loop(self, stop: StopRequest) -> None:
        last_heartbeat, has_free_worker, sent_heartbeat = time.monotonic(), True, False
        while True:
            if has_free_worker:
                self._start_trials(stop)
            if self.backup:
                self.backup.sync(has_changed=has_free_worker or sent_heartbeat)
            if not self._running:
                return
            if stop.signal_number:
                warn("stopping; the trials save first")
                for running in self._running.values():
                    running.process.terminate()  # a run saves on SIGTERM
            TrialProcess.wait_for_any(self._running.values())
            has_free_worker = False
            for worker, running in list(self._running.items()):
                has_exited = not running.process.is_alive()  # checked first, so no score is missed
                for epoch, score in running.receive_scores():
                    self._on_score(running, epoch, score)
                if has_exited:
                    self._on_exit(self._running.pop(worker))
                    has_free_worker = True
            if sent_heartbeat := time.monotonic() > last_heartbeat + HEARTBEAT_SECONDS:
                last_heartbeat = time.monotonic()
                self._send_heartbeats()

    def _start_trials(self, stop: StopRequest) -> None:
        total = self.options.trials or len(self.sampler.grid) or _DEFAULT_TRIALS
        for worker, gpus in enumerate(self.worker_gpus):
            if worker in self._running:
                continue
            if stop.signal_number or not (trial := self._claim_trial()):
                return
            self._started_numbers.add(trial.number)
            of_total = f" of {total}" if trial.number <= total else ""
            again = ", again" if trial.attempt else ""
            notice(f"Trial {trial.number}{of_total}{again}: {format_values(trial.values)}")
            self._running[worker] = _RunningTrial(trial, self._make_job(trial, gpus))

    def _claim_trial(self) -> Trial | None:
        """Claim an unfinished trial, or else a new one. Return None if there is neither."""
        while True:
            trials = self.store.trials()
            earlier = next(filter(self._should_resume, trials), None)
            if not earlier and len(trials) >= self.max_trials:
                return None
            values = earlier.values if earlier else self.sampler.propose(trials)
            if values is None:
                return None
            if trial := self.store.claim(values, earlier):
                if trial.number <= self.max_trials:
                    return trial
                # Another process has claimed the last trial in the meantime.
                self.store.finish(trial.entry, "stopped", is_spare=True)

    def _should_resume(self, trial: Trial) -> bool:
        is_wanted = trial.number <= self.max_trials and trial.values in self.space
        if not is_wanted or trial.number in self._started_numbers:
            return False
        if trial.state == "failed":
            return self.options.retry and trial.entry in self._failed_earlier
        return trial.state == "stopped" or self.store.is_abandoned(trial)

    def _make_job(self, trial: Trial, gpus: tuple[int, ...]) -> Job:
        layers, folder = self.space.layers(trial.values), self.folder / trial.name
        overrides: dict[str, Any] = {"save": folder}
        if self.upload:
            overrides["upload"] = (self.upload / trial.name).url
        if gpus and trial.values.keys().isdisjoint(DEVICE_CHOICE):
            layers = [layer.without(DEVICE_CHOICE.__contains__) for layer in layers]
            overrides["devices"] = gpus
        layers.append(Layer(COMMAND_LINE, overrides))
        is_retry, may_be_pruned = trial.attempt > 0, bool(self.options.prune)
        name = f"{self.folder.resolve().name}-{self.store.trials()[0].token[:6]}"
        parallel = len(self.worker_gpus)
        return Job(layers, folder, trial.token, is_retry, may_be_pruned, parallel, name)

    def _on_score(self, running: _RunningTrial, epoch: int, score: float) -> None:
        # An earlier attempt may have reported epochs beyond its last checkpoint.
        running.reports = {e: s for e, s in running.reports.items() if e < epoch} | {epoch: score}
        prune_from, is_pruned = self.options.prune, False
        try:
            self.store.report(running.trial.entry, epoch, score)
            if prune_from:
                trials = self.store.trials()
                is_pruned = should_prune(running.reports, trials, self.objective, prune_from)
        except StorageError as error:
            warn(f"{error}; the trials continue")
        if prune_from:
            running.reply(may_continue=not is_pruned)
        if time.monotonic() > running.last_shown_at + _PROGRESS_SECONDS:
            running.last_shown_at = time.monotonic()
            notice(f"Trial {running.trial.number} at epoch {epoch}: {self._format_score(score)}")

    def _send_heartbeats(self) -> None:
        try:
            for running in self._running.values():
                if not (running.is_taken_over or self.store.send_heartbeat(running.trial.entry)):
                    running.is_taken_over = True
                    running.process.terminate()
        except StorageError as error:
            warn(f"{error}; the trials continue")

    def _on_exit(self, running: _RunningTrial) -> None:
        """Record how a trial has ended, tell the user, and update the results."""
        trial, folder = running.trial, self.folder / running.trial.name
        title = f"Trial {trial.number}"
        if running.is_taken_over:
            notice(f"{title} has been taken over by another process")
            return
        state, cause = running.final_state()
        outcome: dict[str, Any] = {}
        if state in ("done", "pruned"):
            try:
                outcome = self._read_outcome(folder)
            except UserError as error:
                if state == "done":
                    state, cause = "failed", str(error)
        if cause:
            outcome["cause"] = cause
        self.store.finish(trial.entry, state, **outcome)
        if state == "done" and self.options.prune and len(running.reports) < 2:
            warn("--prune has nothing to act on with one validation; see --validation_frequency")
        duration = f"{time.monotonic() - running.started_at:,.0f} s"
        if state == "failed":
            console.print(f"{title} failed: {cause}. See {folder / OUTPUT}", Fore.RED)
        elif state == "stopped":
            notice(f"{title} has stopped unfinished")
        elif state == "pruned":
            notice(f"{title} is pruned at epoch {max(running.reports)}, after {duration}")
        else:
            line = f"{title} is done in {duration}: {self._format_score(outcome['score'])}"
            if self.results.ranked()[0].number == trial.number:
                console.print(f"{line}, the best so far", Fore.GREEN)
            else:
                notice(line)
        self.results.update()

    def _read_outcome(self, folder: Path) -> dict[str, Any]:
        """Read a finished trial's scores and config, to store for machines without its folder."""
        run = read_run(folder, folder.name)
        name = self.objective.name or run.main or "score"
        if name not in run.scores:
            raise UserError(f"it has no finite {name}")
        config = (folder / "config.yaml").read_text(encoding="utf-8")
        outcome: dict[str, Any] = asdict(run) | {"settings": {}}
        return {"score": run.scores[name], "outcome": outcome, "config": config}

    def _format_score(self, score: float) -> str:
        return format_scores({self.objective.name or "loss": score})

    def _stop_trials(self) -> None:
        """Stop the trials that still run, as after an error, and wait while they save."""
        # The store needs no update: their claims end with this process.
        while alive := [each for each in self._running.values() if each.process.is_alive()]:
            for running in alive:
                running.process.terminate()
                for _ in running.receive_scores():
                    running.reply(may_continue=True)
            TrialProcess.wait_for_any(alive)


def _sweep_folder(layers: Sequence[Layer], shared: Options) -> Path:
    folder = shared.save
    if not any("save" in layer.values for layer in layers):
        folder = default_folder([*shared.config, "sweep"])
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--save {folder}: this is a file, not a folder")
    if (folder / "args.txt").exists():
        raise UserError(f"--save {folder}: it holds a run; give the sweep a folder of its own")
    return folder


def _warn_of_evolution_flags(options: SweepOptions, axes: Sequence[Axis]) -> None:
    flags = [flag for flag in vars(options) if flag.startswith("evolve_")]
    given = [f"--{flag}" for flag in flags if getattr(options, flag) != getattr(SweepOptions, flag)]
    given += [f"the gain of {a.flag}" for a in axes if isinstance(a, Range) and a.gain != 1]
    if given:
        warn(f"{given[0]} has no effect without --sampler evolve")


def _report_unfinished(states: Sequence[str]) -> None:
    if running := states.count("running"):
        notice(
            f"{running:,} still running in other processes, which will complete the results. If "
            f"one is gone, this command takes over after {TIMEOUT_SECONDS // 60} minutes"
        )
    if stopped := states.count("stopped"):
        notice(f"{stopped:,} unfinished; repeat the command to resume")
    if set(states) == {"failed"}:
        raise RunStopped("every trial has failed; fix the cause, then run them again with --retry")
    if failed := states.count("failed"):
        notice(f"{failed:,} failed, for the causes in trials.csv; --retry runs them again")
