"""Class-balanced sampling weights for `--weighted_sampling`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from runner import UserError, VisionDatasetHooks, hooks_of
from runner_detect.hooks import DetectionDatasetHooks

#: An image's minimum weight, as a fraction of the mean, so that images without objects are drawn.
_MIN_WEIGHT = 0.1


def require_labels(datasets: Iterable[Any]) -> None:
    """Raise `UserError` unless every dataset has a method `labels(index)`."""
    for dataset in datasets:
        if hooks_of(dataset, VisionDatasetHooks).classes == []:
            raise UserError("--weighted_sampling needs labels, and a training set has none")
        if hooks_of(dataset, DetectionDatasetHooks).labels is None:
            name = type(dataset).__name__
            raise UserError(f"--weighted_sampling: give {name} a method labels(index)")


def image_weights(datasets: Sequence[Any], ap_by_class: Mapping[int, float]) -> np.ndarray:
    """Return a sampling weight for each image, higher if its classes are rare or have a low AP.

    The weight is the sum over the image's objects of (1 − class AP)² ÷ class frequency. A class
    that validation has not scored gets the mean AP.
    """
    labels = [np.asarray(d.labels(index), np.int64) for d in datasets for index in range(len(d))]
    classes = np.concatenate(labels)
    mean_ap = np.mean(list(ap_by_class.values())) if ap_by_class else 0.0
    counts = np.bincount(classes, minlength=1)
    errors = 1 - np.array([ap_by_class.get(label, mean_ap) for label in range(len(counts))])
    image_indices = np.repeat(np.arange(len(labels)), [len(each) for each in labels])
    weights = np.bincount(image_indices, errors[classes] ** 2 / counts[classes], len(labels))
    return np.maximum(weights, _MIN_WEIGHT * weights.mean() or 1)
