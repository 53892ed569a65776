"""Finds a YOLO dataset's splits and class names, from a data.yaml, a .data file or folders."""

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
_SPLIT_KEYS = {"training": ("train",), "validation": ("val", "valid", "validation", "test")}


@dataclass(frozen=True)
class Layout:
    """Where a dataset's images are. Each split is a list of folders or of image lists.

    Attributes:
        unsplit: The images of a dataset that has no splits.
        missing: The error message for "training" or "validation", if it is named but not found.
    """

    training: list[Path]
    validation: list[Path]
    names: list[str] | None = None
    has_keypoints: bool = False
    unsplit: list[Path] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)


def find_layout(root: Path) -> Layout:
    """Find a dataset's splits and class names, from its config file or else its folder names."""
    if root.suffix.lower() in CONFIG_SUFFIXES and not root.is_dir():
        return _layout_from_config(root)
    files = [root / name for name in list_folder(root) if name.lower().endswith(CONFIG_SUFFIXES)]
    with_usual_name = [file for file in files if file.stem.lower() in ("data", "dataset")]
    files = with_usual_name or [file for file in files if _is_dataset_config(file)]
    if len(files) > 1:
        raise UserError(f"{root} holds {files[0].name} and {files[1].name}; name one", "root")
    if files:
        return _layout_from_config(files[0])
    images = next((root / n for n in list_folder(root) if n.lower() == "images"), root)
    folders = [images / name for name in list_folder(images) if (images / name).is_dir()]
    if splits := group_by_split(folders, [folder.name for folder in folders]):
        return Layout(
            splits.get("training", []), splits.get("validation", []), _find_class_names(root)
        )
    return Layout([images], [], _find_class_names(root), unsplit=[images])


def _is_dataset_config(path: Path) -> bool:
    try:
        return bool({"train", "val", "valid"} & _read_config(path).keys())
    except UserError:
        return False


def _read_config(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".data":
        config = {}
        for number, line in read_lines(path, 2**20):
            key, equals, value = re.sub(r"(^|\s)[#;].*", "", line).partition("=")
            if key and not equals:
                raise UserError(
                    f"{path}, line {number}: expected key=value, not {line[:60]!r}", "root"
                )
            config[key.strip().lower()] = value.strip()
        return config
    try:
        contents = read_yaml(path)
    except UserError as error:
        raise UserError(f"{path}: {error}", parameter="root") from None
    return {key.lower(): v for key, v in contents.items()} if isinstance(contents, dict) else {}


def _layout_from_config(path: Path) -> Layout:
    config, finder = _read_config(path), PathFinder(path)
    if isinstance(base := config.get("path"), str):
        finder.set_base(base)
    splits: dict[str, list[Path]] = {"training": [], "validation": []}
    missing = {}
    for split, keys in _SPLIT_KEYS.items():
        if key := next((key for key in keys if config.get(key)), None):
            listed = config[key] if isinstance(config[key], list) else [config[key]]
            try:
                splits[split] = [finder.find(str(each), f"{path}: {key}") for each in listed]
            except PathNotFound as error:  # an error only for a run that needs this split
                missing[split] = str(error)
    if not any(splits.values()):
        default = f"{path} names no images under `train` or `val`"
        raise UserError(next(iter(missing.values()), default), parameter="root")
    names, has_keypoints = _class_names(config, path, finder), "kpt_shape" in config
    return Layout(splits["training"], splits["validation"], names, has_keypoints, missing=missing)


def _class_names(config: dict[str, Any], path: Path, finder: PathFinder) -> list[str] | None:
    names, count = config.get("names"), str(config.get("nc") or config.get("classes") or "")
    if isinstance(names, str):
        names = read_names(finder.find(names, f"{path}: names"))
    elif isinstance(names, dict):
        if set(names) != set(default_names(len(names))):
            raise UserError(f"{path}: `names` must be numbered from 0, without gaps", "root")
        names = [names[key] for key in default_names(len(names))]
    if names and not all(name and isinstance(name, str) for name in names):
        raise UserError(f"{path}: one of its `names` is empty, or is not text", parameter="root")
    if count and not (count.isdecimal() and len(count) < 10 and 0 < int(count) <= MAX_CLASSES):
        raise UserError(f"{path}: {count[:40]!r} is not a number of classes", parameter="root")
    if names and count and len(names) != int(count):
        raise UserError(f"{path}: it counts {count} classes and names {len(names)}", "root")
    if names:
        return list(map(str, names))
    return default_names(int(count)) if count else None


def _find_class_names(root: Path) -> list[str] | None:
    """Read class names from a file near `root`, where LabelImg, CVAT and Roboflow put it."""
    if root.is_dir():
        folders = [root, root / "labels", root / "images", root / "train"]
    else:
        folders = [root.parent]
    for folder in folders:
        names = list_folder(folder)
        found = [n for n in names if n == "classes.txt" or n.endswith((".names", ".labels"))]
        if len(found) == 1:
            return read_names(folder / found[0]) or None
    return None
