"""The record of the data that weights have been trained on."""

from collections.abc import Mapping
from typing import Any

from runner.config.config import Config
from runner.engine.coverage import labels_of
from runner.engine.mixture import members_of
from runner.engine.parts import Parts
from runner.engine.progress import Progress


def note_data(parts: Parts, progress: Progress) -> None:
    """Start a new entry in the weights' history, unless the last is of the same data."""
    stored, members = parts.plan.stored[progress.stage], members_of(parts.feeds["training"].dataset)
    entry, *others = (_entry(slot, data, stored, parts.config) for slot, data in members.items())
    entry |= {"mixed_with": others} if others else {}
    if covers := labels_of(members.values()):
        entry["covers"] = covers
    entry["steps"] = 0
    if not (progress.step and progress.history and progress.history[-1] | {"steps": 0} == entry):
        progress.history.append(entry)


def _entry(slot: str, dataset: Any, stored: Mapping[str, Any], config: Config) -> dict[str, Any]:
    prefix = f"{slot}_"
    parameters = {f.removeprefix(prefix): v for f, v in stored.items() if f.startswith(prefix)}
    for name in getattr(dataset, "training_only", ()):  # a dozen zeros would hide the rest
        if name in parameters and not config.settings[prefix + name].changed:
            del parameters[name]
    return {"dataset": stored[slot], "parameters": parameters, "samples": len(dataset)}
