"""The record of the data that weights have been trained on."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from runner.components.signature import parameters_of
from runner.config.config import Config
from runner.console import warn
from runner.engine.checkpoints import Checkpoint
from runner.engine.coverage import labels_of
from runner.engine.mixture import members_of
from runner.engine.parts import Parts
from runner.engine.progress import Progress
from runner.engine.state import changed_flags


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


def warn_of_changed_data(parts: Parts, checkpoint: Checkpoint, progress: Progress) -> None:
    """Warn if the same flags now give other training data than when the checkpoint was saved."""
    feed, config = parts.feeds["training"], parts.config
    for flag in changed_flags(parts, checkpoint, progress):
        slot = config.slot_of(flag)
        if (slot and slot.base == "training_dataset") or flag in parameters_of(config.task_class):
            return  # the run has said which flags differ
    stored = checkpoint.training.get("data_fingerprint")
    entry = progress.history[-1] if progress.history else {}
    samples = sum(each.get("samples", 0) for each in (entry, *entry.get("mixed_with", ())))
    if samples and samples != len(feed.dataset):
        change = f"it had {samples:,} samples and now has {len(feed.dataset):,}"
    elif stored and feed.fingerprint and not _is_close(stored, feed.fingerprint):
        change = "its samples differ"
    else:
        return
    warn(f"the training data has changed since the checkpoint was saved: {change}")


def _is_close(first: list[float], second: list[float]) -> bool:
    """Not equal, since another machine may round differently."""
    return len(first) == len(second) and np.allclose(first, second, rtol=1e-3, equal_nan=True)


def _entry(slot: str, dataset: Any, stored: Mapping[str, Any], config: Config) -> dict[str, Any]:
    prefix = f"{slot}_"
    parameters = {f.removeprefix(prefix): v for f, v in stored.items() if f.startswith(prefix)}
    for name in getattr(dataset, "training_only", ()):  # a dozen zeros would hide the rest
        if name in parameters and not config.settings[prefix + name].changed:
            del parameters[name]
    return {"dataset": stored[slot], "parameters": parameters, "samples": len(dataset)}
