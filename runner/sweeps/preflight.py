"""What is checked before the first trial starts, and what the trials are ranked by."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from runner.components.signature import REQUIRED
from runner.components.text import to_text
from runner.config.config import COMMAND_LINE, Config, Layer
from runner.console import console, warn
from runner.data.loader import Loader
from runner.engine.build import score_directions
from runner.engine.plan import make_plan
from runner.engine.resume import find_resume_point
from runner.errors import UserError, format_names
from runner.runtime.devices import Devices
from runner.runtime.distributed import World
from runner.sweeps.axes import Choices, Range, key_of
from runner.sweeps.runs import as_text
from runner.sweeps.space import Space, Values, grid_of, without_bare_resume

_MOST_COMBINED = 200
_MOST_READINGS = 20


@dataclass(frozen=True)
class Objective:
    """The main metric; or, without a name, the validation loss."""

    name: str | None
    higher_is_better: bool

    def __str__(self) -> str:
        return f"the {'highest' if self.higher_is_better else 'lowest'} {self.name or 'loss'}"

    def cost(self, score: float) -> float:
        return -score if self.higher_is_better else score


def preflight(space: Space, nowhere: Path) -> Objective:
    """Resolve the flags with each of their values, and look at each set of data."""
    by_data: dict[str, Values] = {}
    for values in {key_of(v): v for v in map(space.applied, _telling_points(space))}.values():
        try:
            config = space.config(values)
            _refuse_unfit(config)
        except UserError as error:
            raise _among(values, error) from None
        by_data.setdefault(_data_key(config), values)
    objectives = {_goal(space, v, nowhere) for v in islice(by_data.values(), _MOST_READINGS)}
    if len(objectives) > 1:
        names = " and ".join(sorted(map(str, objectives)))
        raise UserError(f"the trials would aim at {names}; put the same one first in --metrics")
    (objective,) = objectives
    _warn_of_lost_settings(space)
    if not objective.name and any(flag.partition("_")[0] == "loss" for flag in space.flags):
        warn("the trials are ranked by losses that differ; name a score with --metrics")
    return objective


def described(values: Values) -> str:
    return ", ".join(f"{flag} {as_text(value)}" for flag, value in values.items())


def _warn_of_lost_settings(space: Space) -> None:
    """Flags win over files and stages, which can make the trials alike or undo a schedule."""
    typed = [*space.fixed_layers[-1].values, *space.flags]
    files = [
        {f: v for file in own for f, v in file.values.items()} for _, own in space.varied_files()
    ]
    apart = [f for f in typed if any(each.get(f) != files[0].get(f) for each in files)]
    if apart:
        warn(
            f"the varied files differ in {format_names(apart)}, but the command line wins over them"
        )
    stages = space.stages(space.applied(next(_telling_points(space))))
    if lost := [f for f in space.flags if any(f in stage.overridden for stage in stages)]:
        warn(f"the varied {format_names(lost)} holds in every stage, whatever the stages say")


def _among(values: Values, error: UserError) -> UserError:
    return UserError(f"{error} (in a trial with {described(values)})")


def _telling_points(space: Space) -> Iterator[dict[str, Any]]:
    """Each value beside each choice of classes, and as many other combinations as are quick."""
    axes = [
        Choices(a.flag, (a.nearest(a.low), a.nearest(a.high))) if isinstance(a, Range) else a
        for a in space.axes
    ]
    first = next(grid_of(axes))
    for shape in grid_of(space.shaping):
        yield first | shape
        for axis in (axis for axis in axes if axis.flag not in shape):
            yield from (first | shape | {axis.flag: value} for value in axis.values)
    yield from islice(grid_of(axes), _MOST_COMBINED)


def _refuse_unfit(config: Config) -> None:
    options = config.options
    if options.profile or options.inference or options.skip_validation:
        flag = next(f for f in ("profile", "inference", "skip_validation") if config[f])
        raise UserError(f"--{flag}: a sweep ranks its trials by their validation")
    if options.resume and options.trains:
        raise UserError(
            "--resume: the same command again goes on with a sweep; --weights starts every trial "
            "from a checkpoint"
        )
    built = ["model", "loss", *["optimizer", "scheduler", "strategy"] * options.trains]
    for slot in built:
        for flag, setting in config.slot_settings(slot).items():
            if setting.value is REQUIRED:
                raise UserError(f"--{flag} is required by --{slot} {config[slot]}")


def _data_key(config: Config) -> str:
    """Alike for runs that read the same files, and score them by the same metrics."""
    settings = [config.slot_settings(slot.name) for slot in config.slots_of_kind("dataset")]
    telling = [
        to_text(setting.value)
        for each in settings
        for flag, setting in each.items()
        if flag in config.slots or flag.endswith("_root") or isinstance(setting.value, Path)
    ]
    return key_of([*telling, config["task"], *config.metrics])


def _goal(space: Space, values: Values, nowhere: Path) -> Objective:
    layers = [*without_bare_resume(space.layers(values)), Layer(COMMAND_LINE, {"save": nowhere})]
    try:
        origin, cpu = find_resume_point(layers, World()), Devices()
        with console.muted(but_warnings=True):
            plan = make_plan(origin.stages, origin.state.stage, cpu, origin.checkpoint, "")
        last = max(plan.datasets)
        config, datasets = plan.stages[last].config, plan.datasets[last]
        slots = [s for s in config.slots_of_kind("dataset") if s.data_name in datasets]
        slot = next((slot for slot in slots if slot.phase == "validation"), None)
        if slot is None:
            raise UserError("a sweep needs scores; name data with --validation_dataset")
        feed = Loader(datasets[slot.data_name], slot, config, plan.tasks[last], cpu)
        directions = score_directions(config, cpu, [feed])
    except UserError as error:
        raise _among(values, error) from None
    return Objective(*next(iter(directions.items()), (None, False)))
