"""One numbering of the classes for a run's datasets and its weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner import UserError, format_names, notice, warn
from runner_detect.coco import key_of

SINGLE = ["object"]


def numbered(count: int) -> list[str]:
    """The names of classes that have none."""
    return [str(number) for number in range(count)]


def settle_classes(
    datasets: Mapping[str, Any], known: Mapping[str, Any], are_fixed: bool
) -> list[str] | None:
    """The run's classes, which each dataset is then told. None if nothing says what they are."""
    own = {s: _names_of(data, s) for s, data in datasets.items() if not s.startswith("inference")}
    taught = [names for slot, names in own.items() if slot.startswith("training")]
    stored = classes_in(known)
    if taught and not are_fixed:
        # Classes without names are as many as any of the sets counts.
        unnamed = [names for names in own.values() if _is_unnamed(names)]
        classes = _joined([*taught, *unnamed] if all(map(_is_unnamed, taught)) else taught)
        if stored and sorted(map(key_of, stored)) == sorted(map(key_of, classes)):
            classes = stored
    elif stored and _is_unnamed(stored) and len(found := _joined([*own.values()])) == len(stored):
        classes = found
    else:
        classes = stored or _joined([*own.values()])
    whose = "the training data" if taught and not are_fixed else "these weights"
    for slot, names in own.items():
        _renumber(datasets[slot], slot, names, classes, whose)
    if classes:
        notice(f"{len(classes):,} class{'es' * (len(classes) > 1)}: {format_names(classes)}")
    return classes or None


def classes_in(facts: Mapping[str, Any]) -> list[str] | None:
    classes, count = facts.get("classes"), facts.get("num_classes")
    if classes is None and count is None:
        return None
    if classes is None and type(count) is int and 0 < count <= 10**6:
        return numbered(count)
    if not (isinstance(classes, list) and all(type(name) is str for name in classes)):
        raise UserError("the checkpoint's stored classes are damaged")
    return classes


def _is_unnamed(names: Sequence[str]) -> bool:
    return list(names) == numbered(len(names))


def _names_of(dataset: Any, slot: str) -> list[str]:
    if not hasattr(dataset, "classes"):
        raise UserError(f"--{slot}: give {type(dataset).__name__} a list of names, as `classes`")
    return [*map(str, dataset.classes)]


def _joined(listings: Sequence[Sequence[str]]) -> list[str]:
    """The first listing as it is, and then what the others add."""
    classes = list(listings[0]) if listings else []
    for names in listings[1:]:
        present = {*map(key_of, classes)}
        classes += [name for name in names if key_of(name) not in present]
    return classes


def _renumber(dataset: Any, slot: str, names: list[str], classes: list[str], whose: str) -> None:
    is_by_place = _is_unnamed(names) or _is_unnamed(classes) or names == classes[: len(names)]
    if is_by_place and len(names) <= len(classes):
        if _is_unnamed(names) and not _is_unnamed(classes):
            warn(f"--{slot} has no names for its classes, which are matched by their numbers")
        return
    by_name = {key_of(name): n for n, name in enumerate(classes)}
    by_name |= {name: n for n, name in enumerate(classes)}  # "A" and "a" may both be classes
    places = [by_name.get(name, by_name.get(key_of(name))) for name in names]
    if unknown := [name for name, place in zip(names, places, strict=True) if place is None]:
        advice = "; --weights starts a training on new classes" * slot.startswith("training")
        raise UserError(
            f"--{slot} {type(dataset).__name__}: its classes include {format_names(unknown)}, but "
            f"those of {whose} are {format_names(classes)}{advice}"
        )
    if hasattr(dataset, "renumber"):
        dataset.renumber(places)
    elif places != [*range(len(names))]:
        raise UserError(
            f"--{slot}: it numbers its classes in another order than {whose}; give it a method "
            "renumber(places)"
        )
