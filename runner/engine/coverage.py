"""Whether two datasets share data, by the labels that they give as `covers`."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any


def labels_of(datasets: Iterable[Any]) -> list[str]:
    labels = (label for dataset in datasets for label in getattr(dataset, "covers", ()))
    return list(dict.fromkeys(map(str, labels)))


def overlap(first: Sequence[str], second: Sequence[str]) -> bool:
    """Labels go from coarse to fine, so "Sintel" overlaps "Sintel/cave_2"."""
    pairs = ((f"{one}/", f"{other}/") for one, other in product(first, second))
    return any(one.startswith(other) or other.startswith(one) for one, other in pairs)
