"""The slots that a strategy adds to a run, such as a teacher and a second optimizer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from runner.components import values
from runner.components.lookup import candidates
from runner.components.signature import Parameter, parameters_of
from runner.components.text import to_words
from runner.config.config import Layer, Setting
from runner.config.flatten import expanded, slot_flags
from runner.config.slots import Slot, declared_by, slot_of
from runner.errors import UserError, error_context
from runner.hooks import StrategyHooks, hooks_of
from runner.task import Task

_KINDS = ("model", "helper", "loss", "optimizer", "scheduler")
_WEIGHTS_HELP = (
    "Its checkpoint, or a run's folder. A runner checkpoint also sets the class and its flags."
)
#: The flags that a model's slot has besides its class's.
_WEIGHT_FLAGS = (
    Parameter("weights", values.union([values.PATH, values.NONE]), None, _WEIGHTS_HELP),
    Parameter("pretrained", values.BOOL, False, "Take its published weights."),
)


def add_strategy_slots(
    strategy: Any,
    stack: Sequence[Layer],
    whole: Sequence[Layer],
    taken: Mapping[str, Setting],
    task_defaults: Mapping[str, Any],
) -> tuple[list[Slot], list[Layer]]:
    """Return a strategy's slots, and the stack with their defaults added.

    The flags of slots that only an overridden strategy declared are dropped from the stack.

    Args:
        whole: The stack as it was while it still named the overridden strategies.
        taken: The flags that exist so far.
        task_defaults: The task's `strategy_defaults`.
    """
    slots = declared_by(strategy)
    with error_context("--strategy"):
        for slot in slots:
            if slot.kind not in _KINDS:
                raise UserError(f"the kind of its slot {slot.name} is none of {', '.join(_KINDS)}")
            if slot_of(slot.name) or any(map(slot.owns, taken)):
                raise UserError(f"this run has other flags that start like its slot {slot.name}")
    for slot in slots:
        stack = [expanded(x, slot.name, slot_flags) if slot.name in x.values else x for x in stack]
    naming = [place for place, layer in enumerate(whole) if "strategy" in layer.values]
    former = [
        slot
        for place in naming[:-1]
        for component in candidates("strategy", " ".join(to_words(whole[place].values["strategy"])))
        for slot in declared_by(component.factory)
        if slot not in slots
    ]
    last = max(naming, default=0)

    def is_left_over(flag: str) -> bool:
        return flag not in taken and any(slot.owns(flag) for slot in former)

    stack = [*(layer.without(is_left_over) for layer in stack[:last]), *stack[last:]]
    defaults = {slot.name: slot.default for slot in slots if slot.default}
    if slots:
        defaults |= hooks_of(strategy, StrategyHooks).slot_defaults
        defaults |= {f: v for f, v in task_defaults.items() if any(s.owns(f) for s in slots)}
    return slots, [replace(stack[0], values={**stack[0].values, **defaults}), *stack[1:]]


def weight_flags(slot: Slot) -> dict[str, Parameter]:
    """Return the `_weights` and `_pretrained` flags of a strategy's model slot."""
    if slot.kind != "model" or slot.name == "model":
        return {}
    return {f"{slot.name}_{parameter.name}": parameter for parameter in _WEIGHT_FLAGS}


def teacher_task_flags(slot: Slot, task: type[Task]) -> dict[str, Parameter]:
    """Return the flags that set the task's options for a strategy's model slot alone."""
    if not weight_flags(slot):
        return {}
    return {
        f"{slot.name}_{name}": Parameter(
            name,
            values.union([parameter.type, values.NONE]),
            None,
            f"Its own --{name}, in place of the one that its weights come with.",
        )
        for name, parameter in parameters_of(task).items()
        if name in task.teacher_flags and parameter.type
    }
