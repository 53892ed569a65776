"""The training history: which data the weights have seen. Checkpoints carry it along."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from runner.components.signature import parameters_of
from runner.config.config import Config
from runner.console import warn
from runner.data.concat import members_of
from runner.data.datasets import labels_of
from runner.data.loader import Loader
from runner.data.streams import size_of
from runner.hooks import DatasetHooks, hooks_of


def history_entry(training_set: Any, stored: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Describe a training set by its class, flags and size. `stored` is the config's values."""
    members, entries = members_of(training_set), []
    for slot, dataset in members.items():
        prefix = f"{slot}_"
        parameters = {f.removeprefix(prefix): v for f, v in stored.items() if f.startswith(prefix)}
        for name in hooks_of(dataset, DatasetHooks).training_only:  # defaults would hide the rest
            if name in parameters and not config.settings[prefix + name].changed:
                del parameters[name]
        entries.append(
            {"dataset": stored[slot], "parameters": parameters, "samples": size_of(dataset)}
        )
    entry, *others = entries
    if others:
        entry["mixed_with"] = others
    if covers := labels_of(members.values()):
        entry["covers"] = covers
    return entry | {"steps": 0}


def is_same_data(old: Mapping[str, Any], new: Mapping[str, Any], config: Config) -> bool:
    """Tell whether an older history entry is of the same data as a new one."""
    prefix, parameters = "training_dataset_", {}
    for name, value in old.get("parameters", {}).items():  # some may have been renamed since
        parameters[config.aliases.get(prefix + name, name).removeprefix(prefix)] = value
    return {**old, "parameters": parameters, "steps": 0} == new


def warn_of_changed_data(
    loader: Loader,
    config: Config,
    changed_flags: Collection[str],
    entry: Mapping[str, Any],
    fingerprint: list[float] | None,
) -> None:
    """Warn if the same flags give other training data than a checkpoint's entry and fingerprint."""
    for flag in changed_flags:
        if flag.startswith(("training_dataset", "collate_fn")) or flag in parameters_of(
            config.task_class
        ):
            return  # the run has already said which flags differ
    samples = sum(each.get("samples", 0) for each in (entry, *entry.get("mixed_with", ())))
    if samples and samples != size_of(loader.dataset):
        change = f"it had {samples:,} samples and now has {size_of(loader.dataset):,}"
    elif fingerprint and loader.fingerprint and not _is_close(fingerprint, loader.fingerprint):
        change = "its samples differ"
    else:
        return
    warn(f"the training data has changed since the checkpoint was saved: {change}")


def _is_close(first: list[float], second: list[float]) -> bool:
    """Compare with a tolerance, since another machine may round differently."""
    return len(first) == len(second) and np.allclose(first, second, rtol=1e-3, equal_nan=True)
