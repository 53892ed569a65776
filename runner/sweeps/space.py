"""The search space of a sweep: its fixed flags, its axes, and the config of each trial."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from runner.compat import AliasDict
from runner.components.signature import parameters_of
from runner.components.text import to_plain, to_words
from runner.config.config import COMMAND_LINE, Config, Layer
from runner.config.files import with_config_files
from runner.config.flatten import slot_flags
from runner.config.options import WEIGHT_SOURCES, Options
from runner.config.resolve import load_plugins, resolve_options
from runner.config.slots import kind_chosen_by
from runner.engine.resume import ResumePoint, find_resume_point
from runner.errors import UnknownFlag, UserError
from runner.runtime.distributed import World
from runner.sweeps.axes import MAX_POINTS, Axis, Choices, Range, json_key

#: One trial's values of the varied flags.
Values = Mapping[str, Any]

_NEVER_VARIED = ("save", "upload", "print_config", "profile", "no_local_plugins")
#: A varied value of these flags is appended to the fixed one, and does not replace it.
_APPENDED = ("config", "plugin")
_MAX_BRANCHES = 1000


@dataclass(frozen=True)
class _Branch:
    """One combination of the varied classes and config files. It decides which flags exist."""

    files: Sequence[Layer]  # read once, so that an edit does not reach later trials
    unknown: Mapping[str, UnknownFlag]  # the fixed or varied flags that this branch lacks
    config: Config  # the other varied flags have the values they would have without --vary


class Space:
    """A sweep's search space. It is conditional: a flag applies only to the classes that have it.

    The last `fixed` layer is the command line. `empty_folder` is the --save for resolving configs.
    """

    def __init__(self, fixed: Sequence[Layer], axes: Sequence[Axis], empty_folder: Path) -> None:
        self.fixed_layers, self._fixed, self._empty_folder = fixed, fixed[-1].values, empty_folder
        self.flags = [axis.flag for axis in axes]
        for flag in self.flags:
            if flag in _NEVER_VARIED:
                raise UserError(f"--vary {flag}: this flag cannot differ between trials")
        load_plugins(fixed)
        self._axes = {axis.flag: axis for axis in axes}
        branching = set(filter(_is_branching, self.flags))
        while True:  # A chosen class may have a parameter that chooses a class in turn.
            self.branch_axes = [_branch_axis(axis) for axis in axes if axis.flag in branching]
            if math.prod(len(axis.values) for axis in self.branch_axes) > _MAX_BRANCHES:
                raise UserError(
                    f"--vary: over the limit of {_MAX_BRANCHES:,} combinations of classes"
                )
            self._branches = {json_key(p): self._make_branch(p) for p in grid_of(self.branch_axes)}
            nested = {flag for each in self._branches.values() for flag in each.config.nested}
            if not nested.intersection(self.flags) - branching:
                break
            branching |= nested.intersection(self.flags)
        for flag in (*self._fixed, *self.flags):
            if all(flag in branch.unknown for branch in self._branches.values()):
                error = next(iter(self._branches.values())).unknown[flag]
                raise UserError(f"--vary {flag}: {error.args[0]}") if flag in self.flags else error
        self._spellings = _spellings(self.flags, [each.config for each in self._branches.values()])
        for flag in self.flags:
            if self.flags.count(flag) > 1 or self._spellings[flag] != flag:
                raise UserError(f"--vary {flag}: it is varied twice")
        of_classes = {axis.flag: axis for axis in self.branch_axes}
        self.axes = [of_classes.get(axis.flag) or self._with_type(axis) for axis in axes]

    def respell(self, values: Values) -> dict[str, Any]:
        """Rename flag aliases in `values` to the name in --vary, or else to the current name."""
        return {self._spellings.get(flag, flag): value for flag, value in values.items()}

    def has_flag(self, flag: str, point: Values) -> bool:
        """Return whether `flag` exists with the classes and config files that `point` picks."""
        return flag not in self._branch_of(point).unknown

    def active_values(self, point: Values) -> dict[str, Any]:
        """Return `point` without the flags that its chosen classes do not have."""
        return {flag: point[flag] for flag in self.flags if self.has_flag(flag, point)}

    def __contains__(self, values: Values) -> bool:
        """Return whether a trial's values lie in this space. An earlier command's may not."""
        if not all(values[a.flag] in a for a in self.branch_axes if a.flag in values):
            return False
        axes = {axis.flag: axis for axis in self.axes if self.has_flag(axis.flag, values)}
        return axes.keys() == values.keys() and all(values[flag] in axes[flag] for flag in axes)

    def grid(self) -> list[dict[str, Any]]:
        """Return every distinct combination of values."""
        if math.prod(len(axis.values) for axis in self.axes) > MAX_POINTS:
            raise UserError(f"--vary: the grid is over the limit of {MAX_POINTS:,} trials")
        return list({json_key(v): v for v in map(self.active_values, grid_of(self.axes))}.values())

    def base_values(self) -> dict[str, Any]:
        """Return the varied flags' values without --vary, from the first branch that has each."""
        settings = [branch.config.settings for branch in reversed(self._branches.values())]
        return {f: to_plain(each[f].value) for each in settings for f in self.flags if f in each}

    def varied_files(self) -> Iterator[tuple[list[str], dict[str, Any]]]:
        """Yield each value of `--vary config`, with the settings that its files add."""
        points = {json_key(p["config"]): p for p in grid_of(self.branch_axes) if "config" in p}
        for point in points.values():
            files = self._branch_of(point).files[len(self.fixed_layers) - 1 :]
            yield point["config"], self._merge(files)

    def layers(self, values: Values) -> list[Layer]:
        """Return the config layers of the trial that has these values."""
        branch = self._branch_of(values)
        command_line = Layer(COMMAND_LINE, self._command_line(values))
        command_line = command_line.without(lambda flag: flag in (*branch.unknown, "config"))
        return _without_bare_resume([*branch.files, command_line])

    def resolve(self, layers: Sequence[Layer], dry_run: bool = True) -> ResumePoint:
        """Resolve a trial's config. A dry run downloads nothing but a checkpoint at a URL."""
        overrides = Layer(COMMAND_LINE, {"save": self._empty_folder, "print_config": dry_run})
        return find_resume_point([*layers, overrides], World())

    def fixed_values(self) -> dict[str, Any]:
        """Return the flags that the command line and its config files give to every trial."""
        values = self._merge(_without_bare_resume(self.fixed_layers))
        return {flag: value for flag, value in values.items() if flag not in self.flags}

    def _merge(self, layers: Sequence[Layer]) -> dict[str, Any]:
        values = [pair for layer in layers for pair in self.respell(layer.values).items()]
        return {f: v for flag, value in values for f, v in slot_flags(flag, value)}

    def _command_line(self, values: Values) -> dict[str, Any]:
        appended = {f: [*self._fixed.get(f, ()), *values[f]] for f in _APPENDED if f in values}
        return {**self._fixed, **values, **appended}

    def _branch_of(self, point: Values) -> _Branch:
        # A trial has no value for a nested flag that its class lacks.
        chosen = {axis.flag: point.get(axis.flag, axis.values[0]) for axis in self.branch_axes}
        return self._branches[json_key(chosen)]

    def _make_branch(self, point: Values) -> _Branch:
        given, files = self._command_line(point), self.fixed_layers[:-1]
        if "config" in point:
            files = with_config_files([Layer(COMMAND_LINE, given)])[:-1]
        given.pop("config", None)
        unknown: dict[str, UnknownFlag] = {}

        def resolve_known(values: Mapping[str, Any]) -> Config:
            while True:
                layer = Layer(COMMAND_LINE, values).without(unknown.__contains__)
                try:
                    return self.resolve(_without_bare_resume([*files, layer])).config
                except UnknownFlag as error:
                    if error.flag not in layer.values:
                        raise
                    unknown[error.flag] = error

        config = resolve_known(given)
        if absent := [flag for flag in self.flags if flag not in config.settings]:
            # This collects their errors. But one that goes to a **kwargs exists once it is given.
            firsts = {flag: _first_value(self._axes[flag]) for flag in absent}
            settings = {**resolve_known(given | firsts).settings, **config.settings}
            config = replace(config, settings=AliasDict(settings, config.aliases))
        return _Branch(files, unknown, config)

    def _with_type(self, axis: Axis) -> Axis:
        branch = next(each for each in self._branches.values() if axis.flag not in each.unknown)
        setting = branch.config.settings.get(axis.flag)
        if not setting and axis.flag.startswith("metrics_"):
            raise UserError(f"--vary {axis.flag}: name the metric, as in metrics_NAME_PARAMETER")
        if not (setting and setting.parameter.type):
            raise UserError(f"--vary {axis.flag}: it is not a flag; vary config files that set it")
        return axis.with_type(setting.parameter.type)


def grid_of(axes: Sequence[Axis]) -> Iterator[dict[str, Any]]:
    """Yield the Cartesian product of the axes, as values by flag."""
    for values in product(*(axis.values for axis in axes)):
        yield {axis.flag: value for axis, value in zip(axes, values, strict=True)}


def _spellings(varied: Sequence[str], configs: Sequence[Config]) -> dict[str, str]:
    """Map each name of a renamed flag to the name in --vary, or else to its current name."""
    real = {flag for config in configs for flag in config.settings}
    aliases = {old: new for c in configs for old, new in c.aliases.items() if old not in real}
    as_varied = {aliases.get(flag, flag): flag for flag in varied}
    return {old: as_varied.get(new, new) for old, new in aliases.items()} | as_varied


def _without_bare_resume(layers: Sequence[Layer]) -> list[Layer]:
    """Drop a --resume without a path. Job scripts often have it, and a sweep resumes anyway."""
    if resolve_options(layers, only=["resume"]).resume is True:
        return [layer.without(lambda flag: flag == "resume") for layer in layers]
    return list(layers)


def _is_branching(flag: str) -> bool:
    """Return whether a flag's value can decide which other flags exist."""
    return bool(kind_chosen_by(flag)) or flag in (*_APPENDED, *WEIGHT_SOURCES)


def _first_value(axis: Axis) -> Any:
    return axis.low if isinstance(axis, Range) else axis.values[0]


def _branch_axis(axis: Axis) -> Choices:
    if isinstance(axis, Range):
        raise UserError(f"--vary {axis.flag}: it takes names, not a range")
    parameter = parameters_of(Options).get(axis.flag)
    if parameter and parameter.type:
        return axis.with_type(parameter.type)
    names = [" ".join(to_words(words)) for words in axis.values]
    return Choices(axis.flag, tuple(dict.fromkeys(names)))
