"""Stages: consecutive parts of one run, each with a length and its own changes to the settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from runner.components import values
from runner.components.text import to_words
from runner.config.config import Config, Layer
from runner.config.options import DEVICE_CHOICE, MODE, STARTING, UNSTORED
from runner.config.resolve import STAGES, resolve
from runner.config.settings import context_of
from runner.errors import UserError

_MAX_STAGES = 1000
_LENGTH = values.with_rule(values.INT, values.at_least(1))
_WHOLE_RUN = (
    *(*UNSTORED, *STARTING, *MODE, *DEVICE_CHOICE, STAGES, "upload"),
    *("task", "plugin", "model", "init", "seed", "total_epochs", "total_steps", "no_checkpoints"),
)
_SCHEDULE_FLAGS = ("schedule_lr_frequency", "schedule_lr_fraction", "schedule_unit")


@dataclass(frozen=True)
class Stage:
    """One stage of a run. A run without `stages:` has a single stage, which lasts to its end.

    Args:
        config: The settings in force.
        epochs: Its length, if that is in epochs.
        steps: Its length, if that is in steps.
        flags: The flags that it sets.
        overridden: Those of its flags that the command line or a later config file overrides.
    """

    config: Config
    epochs: int | None = None
    steps: int | None = None
    flags: tuple[str, ...] = ()
    overridden: tuple[str, ...] = ()

    @property
    def length(self) -> dict[str, int]:
        return {unit: n for unit, n in (("epochs", self.epochs), ("steps", self.steps)) if n}

    @property
    def sets_optimizer(self) -> bool:
        return any(self.config.slots["optimizer"].owns(flag) for flag in self.flags)

    @property
    def sets_schedule(self) -> bool:
        return self.sets_optimizer or any(map(is_schedule_flag, self.flags))


def is_schedule_flag(flag: str) -> bool:
    return flag in _SCHEDULE_FLAGS or flag.split("_")[0] == "scheduler"


def resolve_stages(layers: Sequence[Layer]) -> list[Stage]:
    """Resolve a config for each stage. A stage's settings carry over, but later layers win."""
    listing = [position for position, layer in enumerate(layers) if STAGES in layer.values]
    entries = _entries(layers[listing[-1]]) if listing else []
    if not entries:
        config = resolve(layers)
        if config.options.stage_steps:
            raise UserError("--stage_steps: this run has no stages; --total_steps limits it")
        return [Stage(config)]
    below, above = list(layers[: listing[-1] + 1]), layers[listing[-1] + 1 :]
    owner, stages = below[-1], []
    for number, entry in enumerate(entries, start=1):
        source = f"{owner.source}, stage {number}"
        overlay = replace(owner, source=source, values=entry)
        overlay = overlay.without(lambda key: key in ("epochs", "steps"))
        if fixed := [flag for flag in overlay.values if flag in _WHOLE_RUN]:
            advice = "; a stage's length is `epochs` or `steps`" if "total_" in fixed[0] else ""
            raise UserError(f"{source}: {fixed[0]} holds for the whole run{advice}")
        below.append(overlay)
        config = resolve([*below, *above])
        overlay = overlay.respelled(config.aliases)
        own = tuple(flag for flag, setting in config.settings.items() if setting.source == source)
        # A mapping has become several flags.
        flat = [flag for flag, value in overlay.values.items() if not isinstance(value, Mapping)]
        lost = tuple(flag for flag in flat if flag not in own)
        epochs, steps = _length(entry, source)
        if limit := config.options.stage_steps:
            epochs, steps = None, min(limit, steps or limit)
        stages.append(Stage(config, epochs, steps, tuple(dict.fromkeys([*flat, *own])), lost))
    return stages


def stored_run(stages: Sequence[Stage], stored: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Combine each stage's stored settings into one config with a `stages` list."""
    if not stages[0].length:
        return dict(stored[0])
    entries: list[dict[str, Any]] = [stages[0].length]
    for stage, now, before in zip(stages[1:], stored[1:], stored, strict=False):
        slot_of = stage.config.slot_of
        differs = {flag for flag in now if flag not in before or before[flag] != now[flag]}
        # A flag of a class that a higher layer has replaced still restarts its slot.
        named = {f if f in now else getattr(slot_of(f), "name", f) for f in stage.flags}
        # Naming a class or a list drops the flags under it, so all of those are repeated.
        restarted = (differs & stage.config.slots.keys()) | (differs | named) & {
            *stage.config.nested
        }
        prefixes = tuple(f"{flag}_" for flag in restarted)
        overlay = {f: v for f, v in now.items() if f in differs | named or f.startswith(prefixes)}
        entries.append(stage.length | overlay)
    return {**stored[0], STAGES: entries}


def _entries(layer: Layer) -> Sequence[Mapping[str, Any]]:
    entries, context = layer.values[STAGES], context_of(STAGES, layer.source)
    if [word.lower() for word in to_words(entries)] == ["none"]:
        return []
    if not isinstance(entries, list | tuple) or not all(isinstance(e, Mapping) for e in entries):
        raise UserError(f"{context}: expected a list of settings in a config file, or none")
    if len(entries) > _MAX_STAGES:
        raise UserError(f"{context}: over the limit of {_MAX_STAGES:,} stages")
    return entries


def _length(entry: Mapping[str, Any], source: str) -> tuple[int | None, int | None]:
    if ("epochs" in entry) == ("steps" in entry):
        raise UserError(f"{source}: give its length as either `epochs` or `steps`")
    unit = "epochs" if "epochs" in entry else "steps"
    length = _LENGTH.read_given(entry[unit], f"{source}: {unit}")
    return (length, None) if unit == "epochs" else (None, length)
