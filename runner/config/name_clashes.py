"""Keeping the meaning of a component's name in defaults, recipes and checkpoints.

In a name that the user types, their plugin wins over a built-in. But a checkpoint means the
component that it was made with, and a default or a recipe means that of its own plugin.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from runner.components.lookup import candidates, name_for, named
from runner.components.registry import Component, builtin_plugins, components, plugin_of
from runner.components.text import to_words
from runner.config.config import Layer
from runner.config.slots import Slot, slots_with


def qualify_names(layer: Layer, task: Component, only: Sequence[Slot] | None = None) -> Layer:
    """Prefix each name in the layer with its plugin, if alone it would mean something else.

    `only` limits this to a strategy's slots, which are known later than the others.
    """
    if layer.is_users and not layer.sources and layer.trusted:
        return layer
    values = dict(layer.values)
    slots = slots_with(values) if only is None else only
    for slot in slots:
        if type(values.get(slot.name)) is str:
            values[slot.name] = _qualified(slot.kind, values[slot.name], layer, task)
    if values.get("metrics") and only is None:
        names = to_words(values["metrics"])
        values["metrics"] = tuple(_qualified("metric", name, layer, task) for name in names)
    return replace(layer, values=values)


def qualify_task(layer: Layer) -> Layer:
    """Prefix the task that a checkpoint names with its plugin, if the name alone is unclear."""
    for task in components("task"):
        is_stored = layer.sources.get(f"task/{task.name}") == task.plugin
        if is_stored and layer.values.get("task") == task.name:
            return replace(layer, values={**layer.values, "task": name_for(task, None)})
    return layer


def _qualified(kind: str, name: str, layer: Layer, task: Component) -> str:
    moved = name.removeprefix("__main__.")  # a script's class that is now in a plugin
    if moved != name and not candidates(kind, name) and candidates(kind, moved):
        return moved
    winners, source = candidates(kind, name, task.name), layer.sources.get(f"{kind}/{name}")
    if source:
        meant = [c for c in components(kind) if (c.plugin, c.name) == (source, name)]
        # A plugin may have been renamed, but a built-in must not take its place.
        if not meant and winners and winners[0].precedence > 0:
            return f"{source}.{name}"
    elif layer.is_users:
        return name
    else:
        meant = _of_own_plugin(named(kind, name, task.name), layer, task) or winners
    if not meant or [c.factory for c in winners] == [meant[0].factory]:
        return name
    return meant[0].qualified_name


def _of_own_plugin(matches: list[Component], layer: Layer, task: Component) -> list[Component]:
    """Keep the matches of the recipe's or the task's plugin. Built-in ones count as one plugin."""
    parents = [plugin_of(parent.__module__) for parent in cast(Any, task.factory).__mro__]
    parents = [name for name in parents if name not in ("runner", "torch")]  # these suit any task
    for plugin in (layer.plugin, task.plugin, *parents):
        if own := [component for component in matches if component.plugin == plugin]:
            return own
    if (layer.plugin or task.plugin) in builtin_plugins:
        return [component for component in matches if component.is_builtin]
    return []
