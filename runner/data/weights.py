"""The weights that training sets give their samples, for balanced sampling."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from runner.config.config import Config
from runner.console import notice, warn
from runner.data.collate import dataset_of, hook_source
from runner.data.concat import members_of
from runner.hooks import DatasetHooks, hooks_of


def weights_of_samples(config: Config, training_set: Any) -> np.ndarray | None:
    """Return each training sample's weight, or None if no dataset has `sampling_weights`."""
    members = members_of(training_set).items()
    weights = _of_mixture([hook_source(config, slot, dataset) for slot, dataset in members])
    if weights is not None:
        notice("Training samples are drawn by their sampling_weights, with replacement")
    return weights


def _of_mixture(sources: Sequence[Any]) -> np.ndarray | None:
    """Join several datasets' weights. Each dataset keeps the fraction that its size gives it."""
    found = [_weights_of(source) for source in sources]
    if all(weights is None for weights in found):
        return None
    parts = []
    for source, weights in zip(sources, found, strict=True):
        parts.append(
            np.ones(len(dataset_of(source))) if weights is None else weights / weights.mean()
        )
    return np.concatenate(parts)


def _weights_of(source: Any) -> np.ndarray | None:
    given, dataset = hooks_of(source, DatasetHooks).sampling_weights, dataset_of(source)
    if given is None and isinstance(dataset, ConcatDataset):
        return _of_mixture(dataset.datasets)
    if given is None and isinstance(dataset, Subset):
        whole = _weights_of(dataset.dataset)
        given = None if whole is None else whole[np.asarray(dataset.indices)]
    if given is None:
        return None
    try:
        weights = np.asarray(given() if callable(given) else given, dtype=np.float64)
    except (TypeError, ValueError):
        weights = np.empty(0)
    is_valid = np.isfinite(weights).all() and (weights >= 0).all() and weights.any()
    if weights.shape != (len(dataset),) or not is_valid:
        warn(
            f"the sampling_weights of {type(dataset).__name__} are not used: they must be "
            f"{len(dataset):,} numbers, none below zero and not all zero"
        )
        return None
    return weights
