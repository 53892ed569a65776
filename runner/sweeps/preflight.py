"""Checks before a sweep's first trial: its flags, its data, and that it matches a stored sweep."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from runner.components.signature import REQUIRED
from runner.components.text import Words, to_text, to_words
from runner.config.config import Config
from runner.config.options import BOOKKEEPING, DEVICE_CHOICE
from runner.console import console, warn
from runner.data.datasets import make_loader
from runner.engine.metrics import score_directions
from runner.engine.plan import make_plan
from runner.engine.teacher import teacher_facts
from runner.errors import UserError, format_names
from runner.runtime.devices import Devices
from runner.samples import Phase
from runner.sweeps.axes import Choices, Range, json_key
from runner.sweeps.runs import format_values
from runner.sweeps.space import Space, Values, grid_of
from runner.sweeps.store import TrialStore

#: The version of what a sweep stores in its study and its folder.
FORMAT = 1
_MAY_CHANGE = (*BOOKKEEPING, *DEVICE_CHOICE, "save", "upload", "config", "no_local_plugins")
_MAX_COMBINATIONS = 200
_MAX_DATASETS_OPENED = 20


@dataclass(frozen=True)
class Objective:
    """The score that a sweep optimizes: the main metric or, without a name, the validation loss."""

    name: str | None
    higher_is_better: bool

    def __str__(self) -> str:  # a sweep stores this text, and compares it on resuming
        return f"the {'highest' if self.higher_is_better else 'lowest'} {self.name or 'loss'}"

    def cost(self, score: float) -> float:
        """Convert a score to a number for which lower is better."""
        return -score if self.higher_is_better else score


def preflight(space: Space) -> Objective:
    """Check the trials' configs and datasets before any trial runs, and return the objective."""
    points = list({json_key(v): v for v in map(space.active_values, _test_points(space))}.values())
    by_data: dict[str, dict[str, Any]] = {}
    for values in points:
        with _naming_trial(values):
            config = space.resolve(space.layers(values)).config
            _check_config(config)
        by_data.setdefault(_data_key(config), values)
    objectives = set()
    for values in islice(by_data.values(), _MAX_DATASETS_OPENED):
        with _naming_trial(values):
            objectives.add(_find_objective(space, values))
    if len(objectives) > 1:
        names = " and ".join(sorted(map(str, objectives)))
        raise UserError(f"the trials would aim at {names}; put the same one first in --metrics")
    (objective,) = objectives
    _warn_of_overrides(space, points[0])
    if not objective.name and any(flag.partition("_")[0] == "loss" for flag in space.flags):
        warn("the trials are ranked by losses that differ; name a score with --metrics")
    return objective


@contextmanager
def _naming_trial(values: Values) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{error} (in a trial with {format_values(values)})") from None


def _test_points(space: Space) -> Iterator[dict[str, Any]]:
    """Yield trial values to check: each value with each varied class, then part of the grid."""
    axes = [
        Choices(a.flag, (a.nearest(a.low), a.nearest(a.high))) if isinstance(a, Range) else a
        for a in space.axes
    ]
    first = next(grid_of(axes))
    for branch in grid_of(space.branch_axes):
        yield first | branch
        for axis in axes:
            if axis.flag not in branch:
                yield from (first | branch | {axis.flag: value} for value in axis.values)
    yield from islice(grid_of(axes), _MAX_COMBINATIONS)


def _check_config(config: Config) -> None:
    for flag in ("profile", "inference", "skip_validation"):
        if config[flag]:
            raise UserError(f"--{flag}: a sweep ranks its trials by their validation")
    slots = ["model", "loss"]
    if config.options.trains:
        slots += ["optimizer", "scheduler", "strategy"]
        if config.options.resume:
            raise UserError(
                "--resume: to resume a sweep, repeat its command; --weights starts every trial "
                "from a checkpoint"
            )
    for slot in slots:
        for flag, setting in config.slot_settings(slot).items():
            if setting.value is REQUIRED and not setting.parameter.may_omit:
                raise UserError(f"--{flag} is required by --{slot} {config[slot]}")


def _data_key(config: Config) -> str:
    """Return a key that is equal for runs that read the same files and use the same metrics."""
    sources = [
        to_text(setting.value)
        for slot in config.slots_of_kind("dataset")
        for flag, setting in config.slot_settings(slot.name).items()
        if flag in config.slots or flag.endswith("_root") or isinstance(setting.value, Path)
    ]
    return json_key([*sources, config["task"], *config.metrics])


def _find_objective(space: Space, values: Values) -> Objective:
    start, cpu = space.resolve(space.layers(values), dry_run=False), Devices()
    with console.muted(keep_warnings=True):
        plan = make_plan(
            start.stages, start.state.stage, cpu, start.checkpoint, "", teacher_facts(start.config)
        )
    last = max(plan.datasets)
    config, datasets = plan.stages[last].config, plan.datasets[last]
    for slot in config.slots_of_kind("dataset"):
        if slot.phase == Phase.VALIDATION and slot.data_name in datasets:
            loader = make_loader(datasets[slot.data_name], slot, config, plan.tasks[last], cpu)
            directions = score_directions(config, cpu, [loader])
            return Objective(*next(iter(directions.items()), (None, False)))
    raise UserError("a sweep needs scores; name data with --validation_dataset")


def _warn_of_overrides(space: Space, values: Values) -> None:
    """Warn if a flag overrides a varied config file, or a varied flag overrides a stage's value."""
    given = [*space.respell(space.fixed_layers[-1].values), *space.flags]
    files = [settings for _, settings in space.varied_files()]
    if lost := [f for f in given if any(file.get(f) != files[0].get(f) for file in files)]:
        warn(f"the varied files differ in {format_names(lost)}, but the command line wins")
    stages = space.resolve(space.layers(values)).stages
    overridden = space.respell({flag: None for stage in stages for flag in stage.overridden})
    if lost := [flag for flag in space.flags if flag in overridden]:
        warn(f"the varied {format_names(lost)} holds in every stage, whatever the stages say")


def check_definition(
    store: TrialStore, space: Space, objective: Objective, trial_gpus: int, advice: str
) -> None:
    """Store a new sweep's fixed flags and objective. On resuming, raise if the command differs."""
    # Values are compared as given, since resolved paths differ between machines.
    fixed = _normalize_flags(space.fixed_values()) | {"trial_gpus": str(trial_gpus)}
    now = {"format": FORMAT, "goal": str(objective), "varied": sorted(space.flags), "fixed": fixed}
    if store.study_attr("runner") is None and store.is_empty():
        store.set_study_attr("runner", now)
    stored, where = store.study_attr("runner"), store.location
    if not isinstance(stored, dict):
        raise UserError(f"{where}: its study {store.name!r} was not made by runner; {advice}")
    if (version := stored["format"]) > FORMAT:
        raise UserError(f"{where}: its format ({version}) is newer than this runner's ({FORMAT})")
    difference = _describe_change(space.respell(stored["fixed"]), fixed)
    if set(space.respell(dict.fromkeys(stored["varied"]))) != set(space.flags):
        difference = f"that varies {', '.join(stored['varied'])}"
    elif not difference and stored["goal"] != now["goal"]:
        difference = f"for {stored['goal']}"
    if difference:
        if {trial.state for trial in store.trials()} != {"failed"}:
            raise UserError(f"{where} holds a sweep {difference}; {advice}")
        store.clear()  # the user has fixed the command, and there is nothing to keep
        check_definition(store, space, objective, trial_gpus, advice)


def check_varied_files(store: TrialStore, space: Space) -> None:
    """Raise if a `--vary config` file was edited after a trial used it. Trials store its name."""
    used = {json_key(t.values.get("config")) for t in store.trials() if t.state != "failed"}
    for names, settings in space.varied_files():
        attr, now = f"runner files {json_key(names)}", _normalize_flags(settings)
        stored = store.study_attr(attr)
        if stored is None or (stored != now and json_key(names) not in used):
            store.set_study_attr(attr, now)
        elif difference := _describe_change(space.respell(stored), now):
            raise UserError(
                f"--vary config: the trials so far had a {to_text(names)} {difference}; give the "
                "changed file another name"
            )


def _describe_change(stored: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    for flag in {**stored, **now}:
        if (old := stored.get(flag)) != (new := now.get(flag)):
            was, wanted = (f"is {text[:80]}" if text else "is not given" for text in (old, new))
            return f"in which --{flag} {was}, and here it {wanted}"
    return None


def _normalize_flags(values: Mapping[str, Any]) -> dict[str, str]:
    return {flag: _normalize(raw) for flag, raw in values.items() if flag not in _MAY_CHANGE}


def _normalize(raw: Any) -> str:
    """Return a value as canonical text, so that 1e-3 in a command equals 0.001 in a file."""
    if isinstance(raw, Mapping):
        return json_key({key: _normalize(value) for key, value in raw.items()})
    if isinstance(raw, list | tuple) and any(isinstance(item, Mapping) for item in raw):
        return " ".join(map(_normalize, raw))
    words = ["true"] if isinstance(raw, Words) and not raw else to_words(raw)
    return to_text([_normalize_word(word) for word in words])


def _normalize_word(word: str) -> str:
    with suppress(ValueError):
        return str(int(word))
    with suppress(ValueError):
        return repr(float(word)).removesuffix(".0")
    return word.lower() if word.lower() in ("true", "false", "none") else word
