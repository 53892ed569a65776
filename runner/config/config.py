"""`Layer`, the raw values from one source, and `Config`, a run's resolved settings."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from runner.compat import AliasDict
from runner.components.importing import plugin_path
from runner.components.lookup import candidates
from runner.components.signature import REQUIRED, Parameter, aliases_of, parameters_of
from runner.components.text import to_plain
from runner.config.options import UNSTORED, WEIGHT_SOURCES, Options
from runner.config.slots import Slot, slot_of
from runner.errors import UserError
from runner.task import Choice, Task

# Sources of values. A fallback is a dataset that the task chose in place of a missing one.
DEFAULT = "default"
FALLBACK = "fallback"
COMMAND_LINE = "command line"


@dataclass(frozen=True)
class Layer:
    """Raw values by flag name from one source, such as a config file. Later layers win.

    Args:
        source: Its name in errors and in `--print_config`.
        values: Words, text or typed values.
        trusted: False for what a checkpoint stores, which must never cause an import.
        plugin: The plugin that the values come from, if they are a recipe's.
        sources: The plugin that each name meant when it was stored, by "kind/name".
        model_slot: The slot that the model flags were really given to, such as "teacher".
    """

    source: str
    values: Mapping[str, Any] = field(default_factory=dict)
    trusted: bool = True
    plugin: str | None = None
    sources: Mapping[str, str] = field(default_factory=dict)
    model_slot: str = "model"

    @property
    def is_users(self) -> bool:
        """Whether the user chose the names in it, as opposed to a default or a recipe."""
        return not self.plugin and self.source not in (DEFAULT, FALLBACK)

    def without(self, unwanted: Callable[[str], bool]) -> "Layer":
        return replace(self, values={k: v for k, v in self.values.items() if not unwanted(k)})

    def respelled(self, aliases: Mapping[str, str]) -> "Layer":
        """Return the layer with each alias replaced by the flag that it stands for."""
        return replace(self, values={aliases.get(k, k): v for k, v in self.values.items()})


@dataclass(frozen=True)
class Setting:
    """A flag's parsed value, with its parameter and the source that gave it."""

    parameter: Parameter
    value: Any
    source: str

    @property
    def changed(self) -> bool:
        return self.value != self.parameter.default


@dataclass(frozen=True)
class Config:
    """The resolved settings of a run. `config["batch_size"]` is that flag's value.

    Args:
        layers: What it was resolved from.
        settings: Every flag's setting.
        factories: The class or function in each slot, or None for an empty slot.
        metrics: The metric classes, by the names under which their scores are recorded.
        dropped: By slot and config file, the flags for a class that a later layer has replaced.
        aliases: The other spellings of renamed flags. `settings` accepts these too.
        facts: The dataset metadata, once the data or a checkpoint has given it.
    """

    layers: tuple[Layer, ...]
    settings: Mapping[str, Setting]
    task_class: type[Task]
    slots: Mapping[str, Slot]
    factories: Mapping[str, Callable[..., Any] | None]
    metrics: Mapping[str, Callable[..., Any]]
    dropped: Mapping[tuple[str, str], list[str]]
    aliases: Mapping[str, str]
    facts: Mapping[str, Any] = field(default_factory=dict)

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
        """Return the slot that a flag belongs to, including the slots that the strategy adds."""
        return next((slot for slot in self.slots.values() if slot.owns(flag)), None)

    def slot_settings(self, slot: str) -> dict[str, Setting]:
        """Return the settings of the slot's own flag and of its component's parameters."""
        return {flag: s for flag, s in self.settings.items() if self.slots[slot].owns(flag)}

    def choice(self, slot: str) -> Choice:
        """Return the slot's component name, and its flags' values by parameter name."""
        parameters = {
            setting.parameter.name: setting.value
            for flag, setting in self.slot_settings(slot).items()
            if flag != slot and setting.value is not REQUIRED
        }
        factory = self.factories[slot]
        return Choice(self[slot], AliasDict(parameters, aliases_of(factory) if factory else {}))

    def flag(self, name: str) -> str:
        """Spell a flag for a message, as the user would type it."""
        return spell_flag(name, self.layers)

    def task_flags(self, names: Sequence[str]) -> list[str]:
        """Keep the `names` that are flags of this run, in both spellings if renamed."""
        flags = [name for name in names if name in self.settings]
        for pair in self.aliases.items():
            if not set(pair).isdisjoint(names):
                flags += pair
        return list(dict.fromkeys(flags))

    def is_unset(self, slot: str) -> bool:
        """Tell whether the user has given neither the slot nor any of its flags."""
        sources = {setting.source for setting in self.slot_settings(slot).values()}
        return sources <= {DEFAULT, FALLBACK}

    @property
    def fallbacks(self) -> list[str]:
        return [slot for slot in self.slots if self.settings[slot].source == FALLBACK]

    def sources(self) -> dict[str, str]:
        """Return the plugin of each chosen component by "kind/name", for checkpoints."""
        chosen = [(slot.kind, self[name]) for name, slot in self.slots.items() if self[name]]
        chosen += [("metric", name) for name in self["metrics"]] + [("task", self["task"])]
        return {
            f"{kind}/{name}": component.plugin
            for kind, name in chosen
            for component in candidates(kind, name, self["task"])
            if component.name == name
        }

    def stored(self, used_data: Collection[str]) -> dict[str, Any]:
        """Return the settings as plain values that repeat the run from any working directory.

        A dataset slot that is neither named nor used is left out. Written down, its default
        root would read as the user's choice, which never falls back.
        """
        idle = [
            slot
            for slot in self.slots_of_kind("dataset")
            if self.settings[slot.name].source == DEFAULT
            and self.is_unset(slot.name)
            and slot.data_name not in used_data
        ]
        unstored = set(UNSTORED)
        if "upload" not in parameters_of(self.task_class):  # a task's own flag of that name wins
            unstored.add("upload")
        stored = {
            flag: to_plain(setting.value, absolute=True)
            for flag, setting in self.settings.items()
            if flag not in unstored and setting.value is not REQUIRED and slot_of(flag) not in idle
        }
        stored["plugin"] = [str(plugin_path(name) or name) for name in self["plugin"]]
        return stored


def spell_flag(name: str, layers: Sequence[Layer]) -> str:
    """Spell a flag for a message. While a teacher is loaded, "weights" is `--teacher_weights`."""
    slot = next((layer.model_slot for layer in layers if layer.model_slot != "model"), None)
    if slot and name in WEIGHT_SOURCES:
        return f"--{slot}_{name}"
    if slot and name.partition("_")[0] == "model":
        return f"--{slot}{name.removeprefix('model')}"
    return f"--{name}"


def hook_dict(hook: Any, slot: str, settings: Mapping[str, Setting]) -> Mapping[str, Any]:
    """Return a hook's dict. If the hook is a function, call it with the slot's flags."""
    if not callable(hook):
        return hook
    own = [setting for flag, setting in settings.items() if flag.startswith(f"{slot}_")]
    try:
        return hook({s.parameter.name: s.value for s in own if s.value is not REQUIRED})
    except UserError:
        return {}  # building the component will report it, with the right flag
