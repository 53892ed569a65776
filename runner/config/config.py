"""A run's resolved settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from runner.components.registry import Choice
from runner.components.signature import REQUIRED, Parameter, parameters_of
from runner.components.text import to_plain
from runner.config.options import Options
from runner.config.slots import DATASET_SLOTS, SLOTS
from runner.task import Task

# Sources that are not the user's doing.
DEFAULT = "default"
FALLBACK = "fallback"
COMMAND_LINE = "command line"


@dataclass(frozen=True)
class Layer:
    """Values by flag name, from one source. Later layers win."""

    source: str
    values: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Setting:
    parameter: Parameter
    value: Any
    source: str

    @property
    def changed(self) -> bool:
        return self.source != DEFAULT and self.value != self.parameter.default


@dataclass(frozen=True)
class Config:
    """Every flag's setting, and the components that the slots hold (None for an empty slot)."""

    layers: tuple[Layer, ...]
    settings: Mapping[str, Setting]
    task_class: type[Task]
    factories: Mapping[str, Callable[..., Any] | None]

    def __getitem__(self, flag: str) -> Any:
        return self.settings[flag].value

    @cached_property
    def options(self) -> Options:
        return Options(**{name: self[name] for name in parameters_of(Options)})

    def slot_settings(self, slot: str) -> dict[str, Setting]:
        """The slot's own flag and those of its component's parameters."""
        return {flag: setting for flag, setting in self.settings.items() if SLOTS[slot].owns(flag)}

    def choice(self, slot: str) -> Choice:
        parameters = {
            setting.parameter.name: setting.value
            for flag, setting in self.slot_settings(slot).items()
            if flag != slot and setting.value is not REQUIRED
        }
        return Choice(self[slot], parameters)

    def left_alone(self, slot: str) -> bool:
        sources = {setting.source for setting in self.slot_settings(slot).values()}
        return sources <= {DEFAULT, FALLBACK}

    def stored(self, phases: tuple[str, ...]) -> dict[str, Any]:
        """Plain values that repeat the run from any working directory, into any folder.

        A dataset slot that is neither named nor used is left out. Written down, its default
        root would read as the user's choice, which never falls back.
        """
        idle = [
            SLOTS[slot]
            for slot in DATASET_SLOTS
            if self.settings[slot].source == DEFAULT
            and self.left_alone(slot)
            and slot.removesuffix("_dataset") not in phases
        ]
        return {
            flag: to_plain(setting.value, absolute=True)
            for flag, setting in self.settings.items()
            if flag != "save"
            and setting.value is not REQUIRED
            and not any(slot.owns(flag) for slot in idle)
        }
