"""Collecting and checking the class names of a run's datasets and of its initial weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.errors import UserError, format_names
from runner.hooks import VisionDatasetHooks, hooks_of


class ClassNames:
    """Collects the class names of a run's datasets and weights, for `Task.learn_facts`.

    The task decides on the run's classes, and on when two names mean the same class.

    Attributes:
        by_slot: The names in each training and validation set's `classes`.
        training: The names of each training set. Empty if the weights fix the classes.
        stored: The names stored with the weights, if any.
    """

    def __init__(
        self, datasets: Mapping[str, Any], known: Mapping[str, Any], are_fixed: bool
    ) -> None:
        self._datasets = datasets
        self.by_slot: dict[str, list[str]] = {}
        self.training: list[list[str]] = []
        for slot, dataset in datasets.items():
            if slot.startswith("inference"):
                continue
            names = hooks_of(dataset, VisionDatasetHooks).classes
            if names is None:
                name = type(dataset).__name__
                raise UserError(f"--{slot}: give {name} a list of names, as `classes`")
            self.by_slot[slot] = [str(name) for name in names]
            if slot.startswith("training") and not are_fixed:
                self.training.append(self.by_slot[slot])
        stored = known.get("classes")
        is_valid = isinstance(stored, list | tuple) and all(type(name) is str for name in stored)
        if stored is not None and not is_valid:
            raise UserError("the checkpoint's stored classes are damaged")
        self.stored = None if stored is None else list(stored)

    def check_mapping(
        self, slot: str, indices: Sequence[int | None], classes: Sequence[str], hook: str
    ) -> None:
        """Raise `UserError` unless a dataset's labels can be mapped to the run's `classes`.

        `indices` has the index in `classes` of each of the dataset's names, or None. `hook` is the
        signature of the `renumber` method that the dataset needs if their order differs.
        """
        dataset, names = self._datasets[slot], self.by_slot[slot]
        source = "the training data" if any(self.training) else "these weights"
        if unknown := [name for name, index in zip(names, indices, strict=True) if index is None]:
            advice = f"name other data with --{slot}_root"
            if slot.startswith("training"):
                advice = "--weights starts a training on new classes"
            raise UserError(
                f"--{slot} {type(dataset).__name__}: its classes include {format_names(unknown)}, "
                f"but those of {source} are {format_names(classes)}; {advice}"
            )
        is_in_order = list(indices) == list(range(len(names)))
        if not (is_in_order or hooks_of(dataset, VisionDatasetHooks).renumber):
            raise UserError(
                f"--{slot}: its classes are in another order than those of {source}; give it a "
                f"method {hook}"
            )
