"""The weights that training sets give their samples, for balanced sampling."""

from typing import Any

import numpy as np

from runner.config.config import Config
from runner.console import notice
from runner.data.collate import dataset_hooks
from runner.data.concat import members_of
from runner.errors import UserError


def sample_weights(config: Config, training_set: Any) -> np.ndarray | None:
    """Return each training sample's weight, or None if no dataset has `sample_weights`.

    In a mixture, each dataset keeps the fraction that its size gives it.
    """
    members = members_of(training_set)
    given = {slot: _weights_of(config, slot, dataset) for slot, dataset in members.items()}
    if all(weights is None for weights in given.values()):
        return None
    notice("Training samples are drawn by their sample_weights, with replacement")
    parts = [np.ones(len(members[s])) if w is None else w / w.mean() for s, w in given.items()]
    return np.concatenate(parts)


def _weights_of(config: Config, slot: str, dataset: Any) -> np.ndarray | None:
    given = dataset_hooks(config, slot, dataset).sample_weights
    if given is None:
        return None
    try:
        weights = np.asarray(given() if callable(given) else given, dtype=np.float64)
    except (TypeError, ValueError):
        weights = np.empty(0)
    is_valid = np.isfinite(weights).all() and (weights >= 0).all() and weights.any()
    if weights.shape != (len(dataset),) or not is_valid:
        raise UserError(
            f"--{slot} {config[slot]}: its sample_weights must be {len(dataset):,} numbers, none "
            "below zero and not all zero"
        )
    return weights
