"""The slots that a strategy adds to a run, such as a teacher and a second optimizer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from runner.components import values
from runner.components.lookup import candidates
from runner.components.signature import Parameter
from runner.components.text import to_words
from runner.config.config import Config, Layer, Setting
from runner.config.slots import Slot, declared_by, slot_of
from runner.errors import UserError

_KINDS = ("model", "helper", "loss", "optimizer", "scheduler")
#: The flags that a model's slot has besides its class's.
WEIGHT_FLAGS = {
    "weights": Parameter(
        "weights",
        values.union([values.PATH, values.NONE]),
        None,
        "Its checkpoint, or a run's folder. One of runner's brings its class and flags along.",
    ),
    "pretrained": Parameter("pretrained", values.BOOL, False, "Take its published weights."),
}


def with_slots_of(
    strategy: Any, stack: Sequence[Layer], whole: Sequence[Layer], taken: Mapping[str, Setting]
) -> tuple[list[Slot], list[Layer]]:
    """Its slots, and the stack with their defaults but without the slots of those it replaces.

    Args:
        whole: The stack as it was while it still named those.
        taken: The flags so far.
    """
    slots = declared_by(strategy)
    for slot in slots:
        if slot.kind not in _KINDS:
            raise UserError(
                f"--strategy: the kind of its slot {slot.name} is none of {', '.join(_KINDS)}"
            )
        if slot_of(slot.name) or any(map(slot.owns, taken)):
            raise UserError(
                f"--strategy: this run has other flags that start like its slot {slot.name}"
            )
    naming = [place for place, layer in enumerate(whole) if "strategy" in layer.values]
    former = [
        slot
        for place in naming[:-1]
        for component in candidates("strategy", " ".join(to_words(whole[place].values["strategy"])))
        for slot in declared_by(component.factory)
        if slot not in slots
    ]
    stack = [
        layer.without(lambda f: f not in taken and any(slot.owns(f) for slot in former))
        if place < max(naming, default=0)
        else layer
        for place, layer in enumerate(stack)
    ]
    defaults = {slot.name: slot.default for slot in slots if slot.default}
    defaults |= getattr(strategy, "slot_defaults", {}) if slots else {}
    return slots, [replace(stack[0], values={**stack[0].values, **defaults}), *stack[1:]]


def weight_flags(slot: Slot) -> dict[str, Parameter]:
    is_loaded = slot.kind == "model" and slot.name != "model"
    return {f"{slot.name}_{name}": p for name, p in WEIGHT_FLAGS.items() if is_loaded}


def as_main_optimizer(config: Config, optimizer: str) -> tuple[Config, dict[str, str]]:
    """A config in which a strategy's optimizer and its scheduler stand in the usual slots.

    Also returns the slots that it has put there.
    """
    own = {"optimizer": optimizer}
    for scheduler in (slot for slot in config.slots.values() if slot.schedules == optimizer):
        own["scheduler"] = scheduler.name
    settings, factories = dict(config.settings), {**config.factories, "scheduler": None}
    for flag in (*config.slot_settings("optimizer"), *config.slot_settings("scheduler")):
        del settings[flag]
    settings["scheduler"] = replace(config.settings["scheduler"], value=None)
    for flag in ("no_bias_decay", "schedule_lr_frequency", "schedule_unit"):  # the model's alone
        settings[flag] = replace(settings[flag], value=settings[flag].parameter.default)
    for usual, slot in own.items():
        settings |= {usual + f.removeprefix(slot): s for f, s in config.slot_settings(slot).items()}
        factories[usual] = config.factories[slot]
    return replace(config, settings=settings, factories=factories), own
