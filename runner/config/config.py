"""`Layer`, the raw values from one source, and `Config`, a run's resolved settings."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from runner.compat import AliasDict
from runner.components.importing import plugin_path
from runner.components.lookup import candidates
from runner.components.nested import NestedType, Takes
from runner.components.signature import REQUIRED, Parameter, aliases_of, parameters_of
from runner.components.text import is_plain, to_plain
from runner.config.objects import GivenObject
from runner.config.options import (
    UNSTORED,
    UNSTORED_CORE_FLAGS,
    WEIGHT_SOURCES,
    YIELD_TO_TASK,
    Options,
)
from runner.config.slots import Slot, slot_of
from runner.errors import UserError
from runner.hooks import StrategyHooks, hooks_of, needs_target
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
        return self.value is not self.parameter.default and self.value != self.parameter.default


@dataclass(frozen=True)
class NestedArgument:
    """How to build the value of a parameter that takes an object, such as a dataclass.

    Args:
        parent: The flag of the slot or nested parameter whose constructor takes it.
        name: The parameter's name.
        owner: That constructor.
        factory: The chosen class or function, or None if there is none.
        is_set: False if the parameter keeps its default.
        preset: Arguments that the parameter's default had, which flags may override.
        plugin: Where the class was found by its name.
        is_imported: Whether only a command may name it, as for a dotted path, and no checkpoint.
        is_annotated: False if only a `class` key in a config showed that it takes an object.
    """

    parent: str
    name: str
    type: NestedType
    owner: Any
    factory: Any = None
    is_set: bool = False
    preset: Mapping[str, Any] = field(default_factory=dict)
    plugin: str | None = None
    is_imported: bool = False
    is_annotated: bool = True

    @property
    def is_partial(self) -> bool:
        """Whether the factory may be passed on uncalled, with only some of its arguments."""
        is_function = inspect.isroutine(self.factory)
        return self.type.takes is Takes.CLASS or (self.type.takes is Takes.CALLABLE and is_function)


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
        nested: How to build the parameters that take objects, by flag.
        unstored: The flags at their defaults that must not be stored, since giving one has effects.
        unsettable: Why a parameter has no flag, by the flag that it would have.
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
    nested: Mapping[str, NestedArgument]
    unstored: Collection[str]
    unsettable: Mapping[str, str]
    facts: Mapping[str, Any] = field(default_factory=dict)

    def __getitem__(self, flag: str) -> Any:
        return self.settings[flag].value

    @cached_property
    def options(self) -> Options:
        hidden = [flag for flag in YIELD_TO_TASK if flag in parameters_of(self.task_class)]
        return Options(**{f: self[f] for f in parameters_of(Options) if f not in hidden})

    @property
    def all_facts(self) -> dict[str, Any]:
        return {**self.task_class.facts, **self.facts}

    @property
    def needs_target(self) -> bool:
        """Whether training and validation need ground truth."""
        strategy = self.factories["strategy"] if self.options.trains else None
        if not hooks_of(strategy, StrategyHooks).needs_target:
            return False
        return bool(self.options.predictions) or needs_target(self.factories["loss"])

    @property
    def has_own_loss(self) -> bool:
        """Whether the model is to compute the loss, since the run needs one and names none."""
        return not (self["loss"] or self.options.inference or self.options.predictions)

    def is_object(self, slot: str) -> bool:
        """Tell whether `runner.run` got an object for this slot, in place of a class."""
        return isinstance(self.factories[slot], GivenObject)

    @property
    def objects(self) -> list[GivenObject]:
        """The objects that `runner.run` got, in slots or as parameters."""
        nested = [argument.factory for argument in self.nested.values()]
        factories = [*self.factories.values(), *self.metrics.values(), *nested]
        return [factory for factory in factories if isinstance(factory, GivenObject)]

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
        parameters = plain_arguments(slot, self.settings)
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
        """Return each component's plugin by "kind/name", and nested imports by "import/flag"."""
        chosen = [(slot.kind, self[name]) for name, slot in self.slots.items() if self[name]]
        chosen += [("metric", name) for name in self["metrics"]] + [("task", self["task"])]
        sources = {
            f"{kind}/{name}": component.plugin
            for kind, name in chosen
            for component in candidates(kind, name, self["task"])
            if component.name == name
        }
        for flag, argument in self.nested.items():
            if argument.plugin:
                sources[f"class/{self[flag]}"] = argument.plugin
            elif argument.is_imported:
                sources[f"import/{flag}"] = self[flag]
        return sources

    def stored_value(self, flag: str) -> Any:
        """Return a flag's value in the plain form in which files hold it."""
        argument = self.nested.get(flag)
        if argument and argument.is_set and not argument.is_annotated:
            return {"class": self[flag], "_partial_": argument.is_partial}
        return to_plain(self[flag], absolute=True)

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
        unstored = {*UNSTORED, *self.unstored}
        unstored |= {*UNSTORED_CORE_FLAGS} - {*parameters_of(self.task_class)}
        stored = {
            flag: self.stored_value(flag)
            for flag, setting in self.settings.items()
            if flag not in unstored and is_plain(setting.value) and slot_of(flag) not in idle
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


def direct_settings(prefix: str, settings: Mapping[str, Setting]) -> dict[str, Setting]:
    """Return the settings of one constructor's own parameters, by name."""
    return {
        setting.parameter.name: setting
        for flag, setting in settings.items()
        if flag == f"{prefix}_{setting.parameter.name}"
    }


def plain_arguments(prefix: str, settings: Mapping[str, Setting]) -> dict[str, Any]:
    """Return the values of one constructor's flags by parameter, without the nested ones."""
    return {
        name: setting.value
        for name, setting in direct_settings(prefix, settings).items()
        if setting.value is not REQUIRED and not setting.parameter.nested
    }


def hook_dict(hook: Any, slot: str, settings: Mapping[str, Setting]) -> Mapping[str, Any]:
    """Return a hook's dict. If the hook is a function, call it with the slot's flags."""
    if not callable(hook):
        return hook
    try:
        return hook(plain_arguments(slot, settings))
    except UserError:
        return {}  # building the component will report it, with the right flag
