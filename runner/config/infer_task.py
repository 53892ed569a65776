"""Inferring the task from the model, loss and datasets that a command names."""

from collections.abc import Iterator, Sequence
from typing import Any

from runner.components.lookup import candidates, find
from runner.components.registry import TASK_BOUND, Component, components, task_of
from runner.components.text import to_words
from runner.config.config import FALLBACK, Layer
from runner.config.objects import ObjectName
from runner.config.slots import slots_with
from runner.errors import UserError

_TELLING_SLOTS = ("model", "training_dataset", "validation_dataset", "inference_dataset")


def implied_task(layers: Sequence[Layer]) -> Component | None:
    """Return the task that the named components belong to, or None if none has one."""
    implied = {
        f"--{flag} {name}": find("task", task, "--task", is_users=False)
        for flag, name, task in _components_with_task(layers)
    }
    classes: list[Any] = [task.factory for task in implied.values()]
    for task, task_class in zip(implied.values(), classes, strict=True):
        if all(issubclass(task_class, other) for other in classes):  # it takes a parent's too
            return task
    if not implied:
        # The default task is flow, which a model or data from a program seldom is.
        values = [layer.values.get(slot) for layer in layers for slot in _TELLING_SLOTS]
        has_object = any(isinstance(value, ObjectName) for value in values)
        return find("task", "generic", "--task", is_users=False) if has_object else None
    by_task = {task.name: choice for choice, task in reversed(implied.items())}
    which = " and ".join(f"{choice} for {task}" for task, choice in reversed(by_task.items()))
    raise UserError(f"these are for different tasks: {which}; choose one with --task")


def _components_with_task(layers: Sequence[Layer]) -> Iterator[tuple[str, str, str]]:
    """Yield (flag, name, task) for each named component that belongs to a task."""
    given = {f: v for layer in layers if layer.source != FALLBACK for f, v in layer.values.items()}
    for slot in slots_with(given):
        if slot.kind in TASK_BOUND and slot.name in given:
            name = " ".join(to_words(given[slot.name]))
            found = candidates(slot.kind, name)
            if isinstance(given[slot.name], ObjectName):
                cls = type(given[slot.name].factory.given)
                found = [c for c in components(slot.kind) if c.factory is cls]
                found = found or [Component(slot.kind, name, cls, cls.__module__)]
            tasks = {task_of(component) for component in found}
            if len(tasks) == 1 and (task := tasks.pop()):
                yield slot.name, name, task
