"""A run's resolved settings."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from runner.compat import AliasDict
from runner.components.importing import plugin_path
from runner.components.lookup import candidates
from runner.components.registry import Choice
from runner.components.signature import REQUIRED, Parameter, aliases_of, parameters_of
from runner.components.text import to_plain
from runner.config.options import UNSTORED, YIELDING, Options
from runner.config.slots import Slot, slot_of
from runner.errors import UserError
from runner.task import Task

# The first two sources are not the user's doing.
DEFAULT = "default"
FALLBACK = "fallback"
COMMAND_LINE = "command line"


@dataclass(frozen=True)
class Layer:
    """Values by flag name, from one source. Later layers win.

    Args:
        source: What errors and `--print_config` call it.
        values: Words, text or typed values.
        trusted: False for what a checkpoint stores, which must never cause an import.
        plugin: The one that the values come from, if they are a recipe's.
        sources: The plugin that each name meant when it was stored, by "kind/name".
    """

    source: str
    values: Mapping[str, Any] = field(default_factory=dict)
    trusted: bool = True
    plugin: str | None = None
    sources: Mapping[str, str] = field(default_factory=dict)

    def without(self, unwanted: Callable[[str], bool]) -> "Layer":
        return replace(self, values={k: v for k, v in self.values.items() if not unwanted(k)})

    def respelled(self, aliases: Mapping[str, str]) -> "Layer":
        """Return the layer with each alias replaced by the flag that it stands for."""
        return replace(self, values={aliases.get(k, k): v for k, v in self.values.items()})


@dataclass(frozen=True)
class Setting:
    parameter: Parameter
    value: Any
    source: str

    @property
    def changed(self) -> bool:
        return self.value != self.parameter.default


@dataclass(frozen=True)
class Config:
    """Every flag's setting, and the components that the slots hold (None for an empty slot).

    `metrics` are by the names under which their scores are recorded. `facts` are the task's, once
    the data or a checkpoint has told them. `dropped` holds, by slot and config file, the flags that
    the file gave to a class which a later source has replaced.
    """

    layers: tuple[Layer, ...]
    settings: Mapping[str, Setting]
    task_class: type[Task]
    slots: Mapping[str, Slot]
    factories: Mapping[str, Callable[..., Any] | None]
    metrics: Mapping[str, Callable[..., Any]]
    facts: Mapping[str, Any] = field(default_factory=dict)
    dropped: Mapping[tuple[str, str], list[str]] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)

    def __getitem__(self, flag: str) -> Any:
        return self.settings[flag].value

    @cached_property
    def options(self) -> Options:
        return Options(**{name: self[name] for name in parameters_of(Options)})

    @property
    def all_facts(self) -> dict[str, Any]:
        return {**self.task_class.facts, **self.facts}

    def slots_of_kind(self, kind: str) -> list[Slot]:
        return [slot for slot in self.slots.values() if slot.kind == kind]

    def slot_of(self, flag: str) -> Slot | None:
        """Also among those that the strategy adds."""
        return next((slot for slot in self.slots.values() if slot.owns(flag)), None)

    def slot_settings(self, slot: str) -> dict[str, Setting]:
        """The slot's own flag and those of its component's parameters."""
        return {flag: s for flag, s in self.settings.items() if self.slots[slot].owns(flag)}

    def choice(self, slot: str) -> Choice:
        parameters = {
            setting.parameter.name: setting.value
            for flag, setting in self.slot_settings(slot).items()
            if flag != slot and setting.value is not REQUIRED
        }
        factory = self.factories[slot]
        return Choice(self[slot], AliasDict(parameters, aliases_of(factory) if factory else {}))

    def left_alone(self, slot: str) -> bool:
        sources = {setting.source for setting in self.slot_settings(slot).values()}
        return sources <= {DEFAULT, FALLBACK}

    @property
    def fallbacks(self) -> list[str]:
        return [slot for slot in self.slots if self.settings[slot].source == FALLBACK]

    def sources(self) -> dict[str, str]:
        """For `Layer.sources`."""
        chosen = [(slot.kind, self[name]) for name, slot in self.slots.items() if self[name]]
        chosen += [("metric", name) for name in self["metrics"]]
        return {
            f"{kind}/{name}": component.plugin
            for kind, name in chosen
            for component in candidates(kind, name, self["task"])
            if component.name == name
        }

    def stored(self, used_data: Collection[str]) -> dict[str, Any]:
        """Plain values that repeat the run from any working directory, into any folder.

        A dataset slot that is neither named nor used is left out. Written down, its default
        root would read as the user's choice, which never falls back.
        """
        idle = [
            slot
            for slot in self.slots_of_kind("dataset")
            if self.settings[slot.name].source == DEFAULT
            and self.left_alone(slot.name)
            and slot.data_name not in used_data
        ]
        unstored = {*UNSTORED, *({*YIELDING} - {*parameters_of(self.task_class)})}
        stored = {
            flag: to_plain(setting.value, absolute=True)
            for flag, setting in self.settings.items()
            if flag not in unstored and setting.value is not REQUIRED and slot_of(flag) not in idle
        }
        stored["plugin"] = [
            str(path) if (path := plugin_path(name)) else name for name in self["plugin"]
        ]
        return stored


def asked(
    factory: Any, attribute: str, slot: str, settings: Mapping[str, Setting]
) -> Mapping[str, Any]:
    """A component's dict of that name, which may be a function of its flags."""
    answer = getattr(factory, attribute, {})
    if not callable(answer):
        return answer
    given = {f: s for f, s in settings.items() if f.startswith(f"{slot}_")}
    try:
        return answer(
            {s.parameter.name: s.value for s in given.values() if s.value is not REQUIRED}
        )
    except UserError:
        return {}  # building it will say so, with the flag at fault
