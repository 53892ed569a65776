"""Chooses one list of classes for a run, so that its datasets and weights use the same indices."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner import ClassNames, UserError, VisionDatasetHooks, format_names, hooks_of, notice, warn
from runner_detect.coco_classes import canonical_name

#: The class names under --single_class.
SINGLE_CLASS = ["object"]


def default_names(num_classes: int) -> list[str]:
    """Return "0", "1" and so on, as names for classes that have none."""
    return [str(index) for index in range(num_classes)]


def resolve_classes(
    datasets: Mapping[str, Any], known: Mapping[str, Any], are_fixed: bool
) -> list[str] | None:
    """Return the run's class names, and renumber each dataset's labels to match them.

    The arguments are those of `Task.learn_facts`. Returns None if nothing defines the classes.
    """
    found, stored = ClassNames(datasets, known, are_fixed), stored_classes(known)
    name_lists = list(found.by_slot.values())
    if any(found.training):
        classes = _union(found.training)
        if all(map(_is_unnamed, found.training)):
            # The highest label may occur only in the validation set.
            classes = _union([classes, *filter(_is_unnamed, name_lists)])
        if stored and sorted(map(canonical_name, stored)) == sorted(map(canonical_name, classes)):
            classes = stored
    else:
        classes = _union(name_lists)
        data_names_them = stored and _is_unnamed(stored) and len(classes) == len(stored)
        if stored and not data_names_them:
            classes = stored
    for slot, dataset in datasets.items():
        if slot in found.by_slot:
            _renumber(dataset, slot, found, classes)
    if classes:
        noun = "class" if len(classes) == 1 else "classes"
        notice(f"{len(classes):,} {noun}: {format_names(classes)}")
    return classes or None


def stored_classes(facts: Mapping[str, Any]) -> list[str] | None:
    """Return a checkpoint's class names, or "0", "1", ... if it stores only `num_classes`."""
    names, count = ClassNames({}, facts, are_fixed=True).stored, facts.get("num_classes")
    if names is not None or count is None:
        return names
    if type(count) is not int or not 0 < count <= 10**6:
        raise UserError("the checkpoint's stored classes are damaged")
    return default_names(count)


def _is_unnamed(names: Sequence[str]) -> bool:
    return list(names) == default_names(len(names))


def _union(name_lists: Sequence[Sequence[str]]) -> list[str]:
    """Merge lists of class names: the first list unchanged, then the new names of the others."""
    classes = list(name_lists[0]) if name_lists else []
    for names in name_lists[1:]:
        present = set(map(canonical_name, classes))
        classes += [name for name in names if canonical_name(name) not in present]
    return classes


def _renumber(dataset: Any, slot: str, found: ClassNames, classes: list[str]) -> None:
    names = found.by_slot[slot]
    match_by_index = _is_unnamed(names) or _is_unnamed(classes) or names == classes[: len(names)]
    if match_by_index and len(names) <= len(classes):
        if _is_unnamed(names) and not _is_unnamed(classes):
            warn(f"--{slot} has no names for its classes, so they are matched by their numbers")
        return
    index_of = {canonical_name(name): index for index, name in enumerate(classes)}
    index_of |= {name: index for index, name in enumerate(classes)}  # "A" and "a" may both exist
    indices = [index_of.get(name, index_of.get(canonical_name(name))) for name in names]
    found.check_mapping(slot, indices, classes, "renumber(indices)")
    if renumber := hooks_of(dataset, VisionDatasetHooks).renumber:
        renumber(indices)
