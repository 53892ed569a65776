"""A sweep from start to end: check everything, join its study, run trials, sum up."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from setproctitle import setproctitle

from runner.checkpoint.upload import upload_target
from runner.components.signature import parameters_of
from runner.config.config import COMMAND_LINE, Layer
from runner.config.files import default_folder, with_config_files
from runner.config.options import DEVICE_CHOICE, Options
from runner.config.resolve import resolve_options, upload_in
from runner.console import console, notice, warn
from runner.errors import Interrupted, RunStopped, UserError
from runner.sweeps.axes import Axis, Range, parse_axis
from runner.sweeps.backup import JOURNAL, Backup
from runner.sweeps.definition import agree_on, agree_on_files, agree_on_keeping, definition_of
from runner.sweeps.evolution import Evolution
from runner.sweeps.keeping import Keeper
from runner.sweeps.ledger import Ledger, Trial
from runner.sweeps.options import Method, SweepOptions
from runner.sweeps.presence import SECONDS_OF_SILENCE, Presence
from runner.sweeps.processes import seats_for
from runner.sweeps.results import Results
from runner.sweeps.sampling import Sampler, usual_method
from runner.sweeps.space import Space
from runner.sweeps.storage import Study
from runner.sweeps.sweep import Sweep
from runner.sweeps.trial import mark_in
from runner.sweeps.vetting import Goal, vet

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
        goal = vet(space, nowhere)
    evolution = Evolution(
        options.evolve_parent,
        options.evolve_parents,
        options.evolve_probability,
        options.evolve_sigma,
    )
    sampler = Sampler(space, goal, method, options.sampler_seed, evolution)
    most = options.trials or (None if method == "grid" else _USUAL_TRIALS)
    seats = seats_for(shared, options.parallel, options.trial_gpus)
    url = upload_in(layers)
    upload = upload_target(url, folder) if url else None
    count = min(filter(None, (most, len(sampler.grid or ()))))
    notice(
        f"Sweep for {goal}: {method}, {count:,} trial{'s' * (count != 1)}, "
        f"{len(seats)} at a time, in {folder}"
    )

    presence = Presence(folder)
    with presence.shown():
        backup = Backup(folder, upload) if upload else None
        study, ledger = _join(options, folder, space, goal, presence, backup)
        console.log_to(folder / "log.txt")
        setproctitle(str(folder))
        if done := sum(trial.is_over for trial in ledger.trials()):
            notice(f"Going on after {done:,} finished trial{'s' * (done != 1)}")
        keeper = Keeper(folder, upload, agree_on_keeping(options.keep, study))
        results = Results(folder, space, goal, ledger, keeper, upload)
        sweep = Sweep(options, space, goal, sampler, ledger, results, seats, most, backup)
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
    goal: Goal,
    presence: Presence,
    backup: Backup | None,
) -> tuple[Study, Ledger]:
    """The sweep's study, which is new or agrees with this command."""
    is_restored = bool(backup and not options.storage and backup.restore_journal())
    other = "--study and --save" if options.storage else "--upload" if is_restored else "--save"
    try:
        study = Study(options.storage or str(folder / JOURNAL), options.study, goal)
        ledger, definition = Ledger(study, presence), definition_of(space, goal, options.trial_gpus)
        _refuse_other_trials(folder, ledger)
        agree_on(definition, study, ledger, f"name another {other}")
        agree_on_files(space, study, ledger)
    except UserError:
        if is_restored:
            (folder / JOURNAL).unlink()
        raise
    return study, ledger


def _refuse_other_trials(folder: Path, ledger: Ledger) -> None:
    marks = [*map(mark_in, folder.glob("trial-*"))]  # first, since other processes add trials
    finished = {mark.get("token") for mark in marks if mark.get("has_finished")}
    if finished - {trial.token for trial in ledger.trials()}:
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
