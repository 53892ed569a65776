"""Chooses one list of classes for a run, so that its datasets and weights use the same indices."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner import ClassNames, UserError, VisionDatasetHooks, format_names, hooks_of, notice
from runner_classify import imagenet


def resolve_classes(
    datasets: Mapping[str, Any], known: Mapping[str, Any], are_fixed: bool
) -> list[str] | None:
    """Return the run's class names, and renumber each dataset's labels to match them.

    The arguments are those of `Task.learn_facts`. Returns None if nothing defines the classes.
    """
    found = ClassNames(datasets, known, are_fixed)
    for slot, dataset in datasets.items():
        _check_unique(dataset, slot)
    labelled = {slot: names for slot, names in found.by_slot.items() if names}
    classes: list[str] | None
    if any(found.training):
        classes = _union(found.training)
        if found.stored and set(found.stored) == set(classes):
            classes = found.stored
    else:
        classes = found.stored or _guess_classes(list(labelled.values()), known.get("num_classes"))
    if classes is None:
        return None
    display_names = [imagenet.display_name(name) for name in classes]
    index_of = {name: index for index, name in enumerate(classes)}
    for slot, names in labelled.items():
        indices = [index_of.get(name) for name in names]
        found.check_mapping(slot, indices, display_names, "renumber(classes)")
        if renumber := hooks_of(datasets[slot], VisionDatasetHooks).renumber:
            renumber(classes)
    notice(f"{len(classes):,} classes: {format_names(display_names)}")
    return classes


def _check_unique(dataset: Any, slot: str) -> None:
    names = hooks_of(dataset, VisionDatasetHooks).classes
    if names is not None and len(set(map(str, names))) < len(names):
        raise UserError(f"--{slot}: two classes of {type(dataset).__name__} have the same name")


def _union(name_lists: Sequence[Sequence[str]]) -> list[str]:
    """Merge lists of class names in order. A subset of ImageNet's ids expands to all 1,000."""
    classes = list(dict.fromkeys(name for names in name_lists for name in names))
    if set(classes) <= set(imagenet.IDS):
        return list(imagenet.IDS)
    if len(classes) < 2:
        raise UserError(
            f"there is only one class, {classes[0]}; name the folder that holds all classes"
        )
    return classes


def _guess_classes(name_lists: Sequence[Sequence[str]], num_classes: Any) -> list[str] | None:
    """Choose class names for weights that have none: the data's, ImageNet's, or "0", "1", ..."""
    if name_lists:
        classes = _union(name_lists)
        if num_classes not in (None, len(classes)):
            raise UserError(
                f"the weights have {num_classes:,} classes without names, and the data has "
                f"{len(classes):,}"
            )
        return classes
    if num_classes == len(imagenet.IDS):
        notice("The weights do not name their 1,000 classes, so ImageNet's are assumed")
        return list(imagenet.IDS)
    return [str(index) for index in range(num_classes)] if num_classes else None
