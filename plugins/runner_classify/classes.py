"""One numbering of the classes for a run's datasets and its weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner import UserError, format_names, notice
from runner_classify import imagenet
from runner_classify.datasets import ImageFolder


def settle_classes(
    datasets: Mapping[str, Any], known: Mapping[str, Any], are_fixed: bool
) -> list[str] | None:
    """The run's classes, which each dataset is then told. None if nothing says what they are."""
    own = {slot: _classes_of(data, slot) for slot, data in datasets.items()}
    labelled = {slot: names for slot, names in own.items() if names}
    taught = [names for slot, names in labelled.items() if slot.startswith("training")]
    stored, count = _stored_classes(known), known.get("num_classes")
    classes: list[str] | None
    if taught and not are_fixed:
        found = _joined(taught)
        classes = stored if stored and {*stored} == {*found} else found
    else:
        classes = stored or _classes_of_bare_weights([*labelled.values()], count)
    if classes is None:
        return None
    whose = "the training data" if taught and not are_fixed else "these weights"
    for slot, names in labelled.items():
        _renumber(datasets[slot], slot, names, classes, whose)
    notice(f"{len(classes):,} classes: {format_names([*map(imagenet.readable, classes)])}")
    is_validated = any(slot.startswith("validation") for slot in datasets)
    if isinstance(datasets.get("training_dataset"), ImageFolder) and not is_validated:
        notice("To validate, hold some pictures out with --training_dataset_validation_share 0.2")
    return classes


def _classes_of(dataset: Any, slot: str) -> list[str]:
    names = getattr(dataset, "classes", None)
    if names is None and not slot.startswith("inference"):
        raise UserError(f"--{slot}: give {type(dataset).__name__} a list of names, as `classes`")
    if names is not None and len({*map(str, names)}) < len(names):
        raise UserError(f"--{slot}: two of the classes of {type(dataset).__name__} have one name")
    return [] if names is None or slot.startswith("inference") else [*map(str, names)]


def _stored_classes(known: Mapping[str, Any]) -> list[str] | None:
    classes = known.get("classes")
    if classes is None:
        return None
    if not (isinstance(classes, list | tuple) and all(type(name) is str for name in classes)):
        raise UserError("the checkpoint's stored classes are damaged")
    return list(classes)


def _joined(listings: Sequence[Sequence[str]]) -> list[str]:
    classes = list(dict.fromkeys(name for names in listings for name in names))
    if {*classes} <= {*imagenet.IDS}:
        return list(imagenet.IDS)
    if len(classes) < 2:
        raise UserError(f"there is only one class, {classes[0]}; name the folder that holds all")
    return classes


def _classes_of_bare_weights(listings: Sequence[Sequence[str]], count: Any) -> list[str] | None:
    """Such weights tell how many classes they have, but not which."""
    if listings:
        classes = _joined(listings)
        if count not in (None, len(classes)):
            raise UserError(
                f"the weights have {count:,} classes without names, and the data {len(classes):,}"
            )
        return classes
    if count == len(imagenet.IDS):
        notice("The weights do not name their 1,000 classes, which are taken for ImageNet's")
        return list(imagenet.IDS)
    return [str(number) for number in range(count)] if count else None


def _renumber(dataset: Any, slot: str, names: list[str], classes: list[str], whose: str) -> None:
    if unknown := [name for name in names if name not in classes]:
        known = format_names([*map(imagenet.readable, classes)])
        advice = "; --weights starts a training on new classes" * slot.startswith("training")
        advice = advice or f"; name other data with --{slot}_root"
        raise UserError(
            f"--{slot} {type(dataset).__name__}: its classes include {format_names(unknown)}, but "
            f"those of {whose} are {known}{advice}"
        )
    if hasattr(dataset, "renumber"):
        dataset.renumber(classes)
    elif names != classes[: len(names)]:
        raise UserError(
            f"--{slot}: it numbers its classes in another order than {whose}; give it a method "
            "renumber(classes)"
        )
