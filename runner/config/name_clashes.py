"""Name clashes that are not the user's to settle: in defaults, recipes and checkpoints."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from runner.components.lookup import candidates
from runner.components.registry import Component, components, plugin_of
from runner.components.text import to_words
from runner.config.config import DEFAULT, FALLBACK, Layer
from runner.config.slots import Slot, slots_with


def settled(layer: Layer, task: Component, only: Sequence[Slot] | None = None) -> Layer:
    """The layer with each name qualified that has come to mean several things."""
    if layer.trusted and not layer.plugin and layer.source not in (DEFAULT, FALLBACK):
        return layer
    values = dict(layer.values)
    for slot in slots_with(values) if only is None else only:
        if isinstance(values.get(slot.name), str):
            values[slot.name] = _meant(slot.kind, values[slot.name], layer, task)
    if values.get("metrics") and only is None:
        names = to_words(values["metrics"])
        values["metrics"] = tuple(_meant("metric", name, layer, task) for name in names)
    return replace(layer, values=values)


def _meant(kind: str, name: str, layer: Layer, task: Component) -> str:
    moved = name.removeprefix("__main__.")  # a script's class that is now in a plugin
    if moved != name and not candidates(kind, name) and candidates(kind, moved):
        return moved
    found, source = candidates(kind, name, task.name), layer.sources.get(f"{kind}/{name}")
    for same in components(kind):
        if (same.plugin, same.name) == (source, name):
            return name if [c.factory for c in found] == [same.factory] else same.qualified_name
    if source and found and found[0].yields:  # a plugin may be renamed, but not be stood in for
        return f"{source}.{name}"
    if len(found) < 2:
        return name
    if not layer.trusted:  # a checkpoint without sources knew only what was registered
        registered = [component for component in found if not component.is_recognised]
        return registered[-1].qualified_name if registered else name
    ancestors = cast(type[Any], task.factory).__mro__
    own = [layer.plugin, task.plugin, *(plugin_of(ancestor.__module__) for ancestor in ancestors)]
    return next((c for p in own for c in found if c.plugin == p), found[0]).qualified_name
