"""The runs that a sweep can make: its fixed flags, and the values of those that vary."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from runner.components.signature import parameters_of
from runner.components.text import Words, to_plain, to_words
from runner.config.config import COMMAND_LINE, Config, Layer
from runner.config.files import with_config_files
from runner.config.options import WEIGHT_SOURCES, Options
from runner.config.resolve import load_plugins, resolve_options
from runner.config.slots import kind_chosen_by
from runner.config.stages import Stage
from runner.engine.resume import ResumePoint, find_resume_point
from runner.errors import UnknownFlag, UserError
from runner.runtime.distributed import World
from runner.sweeps.axes import MOST_POINTS, Axis, Choices, Range, key_of

#: By flag, the plain values of one trial.
Values = Mapping[str, Any]

_NEVER_VARIED = ("save", "upload", "print_config", "profile", "no_local_plugins")
_ADDED_TO = ("config", "plugin")
_MOST_SHAPES = 1000


@dataclass(frozen=True)
class _Shape:
    """What a choice of classes and files makes of a run.

    Args:
        files: Read once, so that an edit does not reach the later trials.
        lacks: Why each flag that was typed or varied is none of this run's.
        config: With the other varied flags as the run has them without the sweep.
    """

    files: Sequence[Layer]
    lacks: Mapping[str, UnknownFlag]
    config: Config


class Space:
    """A flag that only some of the varied classes have holds for those alone.

    Args:
        fixed: The config files, and last the flags as typed.
        axes: As parsed. Here they get their flags' types.
        nowhere: A folder that holds no run, to stand for a trial's.
    """

    def __init__(self, fixed: Sequence[Layer], axes: Sequence[Axis], nowhere: Path) -> None:
        self.fixed_layers, self._fixed, self._nowhere = fixed, fixed[-1].values, nowhere
        flags = [axis.flag for axis in axes]
        for flag in flags:
            if flag in _NEVER_VARIED:
                raise UserError(f"--vary {flag}: this flag cannot differ between trials")
            if flags.count(flag) > 1:
                raise UserError(f"--vary {flag}: it is varied twice")
        load_plugins(fixed)
        self.shaping = [_shaping(axis) for axis in axes if _shapes_a_run(axis.flag)]
        if math.prod(len(axis.values) for axis in self.shaping) > _MOST_SHAPES:
            raise UserError(f"--vary: over the limit of {_MOST_SHAPES:,} combinations of classes")
        self._raw_axes = axes
        self._shapes = {key_of(point): self._shape(point) for point in grid_of(self.shaping)}
        for flag in (*self._fixed, *flags):
            if all(flag in shape.lacks for shape in self._shapes.values()):
                error = next(iter(self._shapes.values())).lacks[flag]
                raise UserError(f"--vary {str(error)[2:]}") if flag in flags else error
        chosen = {axis.flag: axis for axis in self.shaping}
        self.axes = [chosen.get(axis.flag) or self._typed(axis) for axis in axes]

    @property
    def flags(self) -> list[str]:
        return [axis.flag for axis in self.axes]

    def has(self, flag: str, point: Values) -> bool:
        """`point` needs only the flags that choose classes and files."""
        return flag not in self._shape_of(point).lacks

    def applied(self, point: Values) -> dict[str, Any]:
        """Of a value for every axis, those that the run has a flag for."""
        return {flag: point[flag] for flag in self.flags if self.has(flag, point)}

    def holds(self, values: Values) -> bool:
        """Earlier trials may be from wider ranges or other lists."""
        if not all(a.flag in values and a.holds(values[a.flag]) for a in self.shaping):
            return False
        axes = [axis for axis in self.axes if self.has(axis.flag, values)]
        return {axis.flag for axis in axes} == {*values} and all(
            axis.holds(values[axis.flag]) for axis in axes
        )

    def grid(self) -> list[dict[str, Any]]:
        if math.prod(len(axis.values) for axis in self.axes) > MOST_POINTS:
            raise UserError(f"--vary: the grid is over the limit of {MOST_POINTS:,} trials")
        return list({key_of(v): v for v in map(self.applied, grid_of(self.axes))}.values())

    def own_values(self) -> dict[str, Any]:
        """What the flags would be without --vary. Classes and files are the first listed."""
        settings = [shape.config.settings for shape in reversed(self._shapes.values())]
        return {f: to_plain(each[f].value) for each in settings for f in self.flags if f in each}

    def varied_files(self) -> Iterator[tuple[list[str], Sequence[Layer]]]:
        """Each value of `--vary config`, with the files that it adds to the fixed ones."""
        points = {key_of(p["config"]): p for p in grid_of(self.shaping) if "config" in p}
        for point in points.values():
            yield point["config"], self._shape_of(point).files[len(self.fixed_layers) - 1 :]

    def layers(self, values: Values) -> list[Layer]:
        shape = self._shape_of(values)
        typed = {f: v for f, v in self._typed_with(values).items() if f not in shape.lacks}
        return [*shape.files, Layer(COMMAND_LINE, typed).without(lambda flag: flag == "config")]

    def config(self, values: Values) -> Config:
        return self._origin(self.layers(values)).config

    def stages(self, values: Values) -> Sequence[Stage]:
        return self._origin(self.layers(values)).stages

    def _origin(self, layers: Sequence[Layer]) -> ResumePoint:
        """Nothing is downloaded or written for it, but a checkpoint behind a URL."""
        only_looking = Layer(COMMAND_LINE, {"save": self._nowhere, "print_config": True})
        return find_resume_point([*without_bare_resume(layers), only_looking], World())

    def _typed_with(self, values: Values) -> dict[str, Any]:
        added = {f: [*self._fixed.get(f, ()), *values[f]] for f in _ADDED_TO if f in values}
        return {**self._fixed, **values, **added}

    def _shape_of(self, point: Values) -> _Shape:
        return self._shapes[key_of({axis.flag: point[axis.flag] for axis in self.shaping})]

    def _shape(self, point: Values) -> _Shape:
        typed = self._typed_with(point)
        *files, _ = (
            with_config_files([Layer(COMMAND_LINE, typed)])
            if "config" in point
            else self.fixed_layers
        )
        typed.pop("config", None)
        lacks: dict[str, UnknownFlag] = {}

        def resolved(values: Mapping[str, Any]) -> Config:
            while True:
                layer = Layer(COMMAND_LINE, values).without(lacks.__contains__)
                try:
                    return self._origin([*files, layer]).config
                except UnknownFlag as error:
                    if error.flag not in layer.values:
                        raise
                    lacks[error.flag] = error

        config = resolved(typed)
        # The run's own words for why it has no such flag.
        if absent := [a.flag for a in self._raw_axes if a.flag not in config.settings]:
            resolved(typed | {flag: Words() for flag in absent})
        return _Shape(files, lacks, config)

    def _typed(self, axis: Axis) -> Axis:
        configs = (s.config for s in self._shapes.values() if axis.flag not in s.lacks)
        setting = next(configs).settings.get(axis.flag)
        if not (setting and setting.parameter.type):
            raise UserError(f"--vary {axis.flag}: it is no flag; vary config files that set it")
        return axis.typed(setting.parameter.type)


def grid_of(axes: Sequence[Axis]) -> Iterator[dict[str, Any]]:
    flags = [axis.flag for axis in axes]
    return (dict(zip(flags, each, strict=True)) for each in product(*(a.values for a in axes)))


def without_bare_resume(layers: Sequence[Layer]) -> list[Layer]:
    """A job's script may well carry it, and a sweep goes on by itself."""
    if resolve_options([layer.without(lambda f: f != "resume") for layer in layers]).resume is True:
        return [layer.without(lambda flag: flag == "resume") for layer in layers]
    return list(layers)


def _shapes_a_run(flag: str) -> bool:
    """Whether its value may decide which other flags there are."""
    return bool(kind_chosen_by(flag)) or flag in (*_ADDED_TO, *WEIGHT_SOURCES)


def _shaping(axis: Axis) -> Choices:
    if isinstance(axis, Range):
        raise UserError(f"--vary {axis.flag}: it takes names, not a range")
    if parameter := parameters_of(Options).get(axis.flag):
        assert parameter.type
        return axis.typed(parameter.type)
    names = [" ".join(to_words(words)) for words in axis.values]
    return Choices(axis.flag, tuple(dict.fromkeys(names)))
