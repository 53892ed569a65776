"""Where a YOLO set's parts are, and what its classes are called."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner import UserError, list_folder, read_yaml
from runner_detect.classes import default_names
from runner_detect.datasets.base import group_by_split
from runner_detect.datasets.yolo.labels import MAX_CLASSES
from runner_detect.datasets.yolo.paths import PathFinder, PathNotFound
from runner_detect.text_files import read_lines, read_names

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
_KEYS = {"training": ("train",), "validation": ("val", "valid", "validation", "test")}


@dataclass(frozen=True)
class Layout:
    """Each part is folders, or lists of pictures. `only` is a set that has no parts.

    `absent` tells of "training" or "validation" if it is named and does not exist.
    """

    training: list[Path]
    validation: list[Path]
    names: list[str] | None = None
    has_keypoints: bool = False
    only: list[Path] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)


def find_layout(root: Path) -> Layout:
    if root.suffix.lower() in CONFIG_SUFFIXES and not root.is_dir():
        return _described(root)
    files = [root / name for name in list_folder(root) if name.lower().endswith(CONFIG_SUFFIXES)]
    files = [f for f in files if f.stem.lower() in ("data", "dataset")] or [
        *filter(_describes, files)
    ]
    if len(files) > 1:
        raise UserError(f"{root} holds {files[0].name} and {files[1].name}; name one", "root")
    if files:
        return _described(files[0])
    pictures = next((root / n for n in list_folder(root) if n.lower() == "images"), root)
    folders = [pictures / name for name in list_folder(pictures) if (pictures / name).is_dir()]
    if parts := group_by_split(folders, [folder.name for folder in folders]):
        return Layout(parts.get("training", []), parts.get("validation", []), _names_near(root))
    return Layout([pictures], [], _names_near(root), only=[pictures])


def _describes(path: Path) -> bool:
    try:
        return bool({"train", "val", "valid"} & {*_entries(path)})
    except UserError:
        return False


def _entries(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".data":
        entries = {}
        for number, line in read_lines(path, 2**20):
            key, equals, value = re.sub(r"(^|\s)[#;].*", "", line).partition("=")
            if key and not equals:
                raise UserError(
                    f"{path}, line {number}: expected key=value, not {line[:60]!r}", "root"
                )
            entries[key.strip().lower()] = value.strip()
        return entries
    try:
        contents = read_yaml(path)
    except UserError as error:
        raise UserError(f"{path}: {error}", parameter="root") from None
    return {key.lower(): v for key, v in contents.items()} if isinstance(contents, dict) else {}


def _described(path: Path) -> Layout:
    entries, finder = _entries(path), PathFinder(path)
    if isinstance(base := entries.get("path"), str):
        finder.start_from(base)
    parts: dict[str, list[Path]] = {"training": [], "validation": []}
    absent = {}
    for part, keys in _KEYS.items():
        if key := next((key for key in keys if entries.get(key)), None):
            listed = entries[key] if isinstance(entries[key], list) else [entries[key]]
            try:
                parts[part] = [finder.find(str(each), f"{path}: {key}") for each in listed]
            except PathNotFound as error:  # a fault only for a run that needs this part
                absent[part] = str(error)
    if not any(parts.values()):
        nothing = f"{path} names no pictures under `train` or `val`"
        raise UserError(next(iter(absent.values()), nothing), parameter="root")
    names, has_keypoints = _names(entries, path, finder), "kpt_shape" in entries
    return Layout(parts["training"], parts["validation"], names, has_keypoints, absent=absent)


def _names(entries: dict[str, Any], path: Path, finder: PathFinder) -> list[str] | None:
    names, count = entries.get("names"), str(entries.get("nc") or entries.get("classes") or "")
    if isinstance(names, str):
        names = read_names(finder.find(names, f"{path}: names"))
    elif isinstance(names, dict):
        if {*names} != {*default_names(len(names))}:
            raise UserError(f"{path}: `names` must be numbered from 0, without gaps", "root")
        names = [names[key] for key in default_names(len(names))]
    if names and not all(name and isinstance(name, str) for name in names):
        raise UserError(f"{path}: one of its `names` is empty, or is no text", parameter="root")
    if count and not (count.isdecimal() and len(count) < 10 and 0 < int(count) <= MAX_CLASSES):
        raise UserError(f"{path}: {count[:40]!r} is no number of classes", parameter="root")
    if names and count and len(names) != int(count):
        raise UserError(f"{path}: it counts {count} classes and names {len(names)}", "root")
    return [*map(str, names)] if names else default_names(int(count or 0)) or None


def _names_near(root: Path) -> list[str] | None:
    """As LabelImg, CVAT and Roboflow leave them."""
    for folder in (
        (root, *(root / inner for inner in ("labels", "images", "train")))
        if root.is_dir()
        else (root.parent,)
    ):
        found = [
            n
            for n in list_folder(folder)
            if n == "classes.txt" or n.endswith((".names", ".labels"))
        ]
        if len(found) == 1:
            return read_names(folder / found[0]) or None
    return None
