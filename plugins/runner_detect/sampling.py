"""How often each training picture is drawn."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from runner import UserError

#: Of the mean weight. No picture is left out for good, not even one without objects.
_FLOOR = 0.1


def require_labels(datasets: Iterable[Any]) -> None:
    for dataset in datasets:
        if not hasattr(dataset, "labels"):
            name = type(dataset).__name__
            raise UserError(f"--weighted_sampling: give {name} a method labels(index)")


def image_weights(datasets: Sequence[Any], average_precision: Mapping[int, float]) -> np.ndarray:
    """The sum over a picture's objects of (1 − AP)² ÷ the number of objects of that class.

    A class that no validation has scored counts as having the mean AP.
    """
    labels = [np.asarray(d.labels(index), np.int64) for d in datasets for index in range(len(d))]
    classes = np.concatenate(labels)
    usual = np.mean([*average_precision.values()] or 0)
    counts = np.bincount(classes, minlength=1)
    misses = 1 - np.array([average_precision.get(number, usual) for number in range(len(counts))])
    owners = np.repeat(np.arange(len(labels)), [*map(len, labels)])
    weights = np.bincount(owners, misses[classes] ** 2 / counts[classes], len(labels))
    return np.maximum(weights, _FLOOR * weights.mean() or 1)
