"""CocoDetection: a dataset with annotations in COCO's JSON format."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from runner import UserError, list_folder, open_image, read_text, warn
from runner_detect.datasets.base import (
    INFERENCE,
    TRAINING,
    DetectionDataset,
    group_by_split,
    require_root,
)

_MAX_FILE_SIZE = 2**31
_INTEGER_KEYS = {"id", "image_id", "category_id", "width", "height"}
_INTEGER = re.compile(r"(0|[1-9]\d{0,17})(\.0)?")


class CocoDetection(DetectionDataset):
    """A dataset in COCO's format. Crowd regions count neither as objects nor as background.

    Args:
        root: The folder with annotations/ and the image folders, or one JSON file.
        annotations: The JSON file, if it is not in `root`. `root` is then the image folder.
    """

    def __init__(
        self, root: Path | None = None, annotations: Path | None = None, slot: str = TRAINING
    ) -> None:
        root = require_root(root)
        file = Path(annotations) if annotations else _find_annotation_file(root, slot == TRAINING)
        try:
            contents = json.loads(read_text(file, _MAX_FILE_SIZE), object_hook=_clean_entry)
            images, categories, objects = _parse_annotations(contents)
        except (UserError, ValueError, RecursionError) as error:
            cause = error if isinstance(error, UserError) else f"not valid JSON: {error}"
            raise UserError(f"{file}: {cause}", "annotations" if annotations else "root") from None
        names = [str(image["file_name"]).replace("\\", "/") for image in images]
        folder, names = _images_folder(root, file, names)
        present = [n for n, name in enumerate(names) if os.path.isfile(folder / name)]  # noqa: PTH113
        if missing := len(names) - len(present):
            warn(f"{missing:,} images that {file} lists are not in {folder}, and are skipped")
        self.whole_length = len(names)
        self.image_ids = [images[n]["id"] for n in present]
        self.category_ids = {str(category["name"]): category["id"] for category in categories}
        self._sizes = [(images[n].get("width"), images[n].get("height")) for n in present]
        self._is_labelled = slot != INFERENCE and objects is not None
        rows = [
            np.array((objects or {}).get(number, [])).reshape(-1, 6) for number in self.image_ids
        ]
        super().__init__(
            [folder / names[n] for n in present], [str(c["name"]) for c in categories], rows
        )

    def __getitem__(self, index: int) -> tuple[Image.Image, np.ndarray | None]:
        path, size = self.path(index), self._sizes[index]
        image = self._image_reader.read_image(path)
        if all(type(side) in (int, float) and side > 0 for side in size) and image.size != size:
            # Some labelling tools ignore the EXIF rotation, so try the unrotated image.
            with open_image(path) as unrotated:
                if unrotated.size != size:
                    raise UserError(
                        f"{path} is {image.width}×{image.height}, but its boxes are for "
                        f"{size[0]}×{size[1]}"
                    )
                is_deep = unrotated.mode.startswith(("I", "F"))
                stored = np.asarray(unrotated if is_deep else unrotated.convert("RGB"))
            image = self._image_reader.read_image(stored)
        return image, self.objects(index) if self._is_labelled else None


def annotation_files(root: Path) -> dict[str, list[Path]]:
    """Find the JSON files in `root` and its subfolders, grouped as "training" and "validation".

    File names decide the split, or else folder names. If neither does, all files get the key "".
    """
    folders = [root, *(root / name for name in list_folder(root) if (root / name).is_dir())]
    files = [f / name for f in folders for name in list_folder(f) if name.lower().endswith(".json")]
    files = [file for file in files if file.name.startswith("instances")] or files
    by_name = group_by_split(files, [file.stem for file in files])
    return by_name or group_by_split(files, [file.parent.name for file in files]) or {"": files}


def _find_annotation_file(root: Path, for_training: bool) -> Path:
    if not root.is_dir():
        return root
    splits, wanted = annotation_files(root), "training" if for_training else "validation"
    files = splits.get(wanted) or splits.get("", [])
    if len(files) != 1:
        found = f"both {files[0].name} and {files[1].name}" if files else "no JSON file"
        raise UserError(f"{root} holds {found} for {wanted}; name the file itself", "root")
    return files[0]


def _images_folder(root: Path, file: Path, names: list[str]) -> tuple[Path, list[str]]:
    """Find the folder with an annotation file's images. Return it, and the images' paths in it.

    Bare file names are tried too, since some labelling tools store paths from another machine.
    """
    split = file.stem.rpartition("_")[2]
    bases = [file.parent, file.absolute().parent.parent]
    if root.is_dir():
        bases.insert(0, root)
    folders = [
        base / inner for base in bases for inner in (split, f"images/{split}", "", "images", "data")
    ]
    for candidates in (names, [name.rpartition("/")[2] for name in names]):
        for folder in folders:
            if any(os.path.isfile(folder / name) for name in candidates):  # noqa: PTH113
                return folder, candidates
    raise UserError(
        f"the images of {file}, such as {names[0][:200]!r}, were not found; give their folder "
        "as the root, and the file as annotations",
        parameter="root",
    )


def _clean_entry(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)  # masks would take gigabytes
    for key in entry.keys() & _INTEGER_KEYS:  # converters write 7.0 and "7"
        if type(entry[key]) is not int and (match := _INTEGER.fullmatch(str(entry[key]))):
            entry[key] = int(match[1])
    return entry


def _parse_annotations(
    contents: Any,
) -> tuple[list[Any], list[Any], Mapping[Any, list[Any]] | None]:
    """Check COCO JSON. Return its images, its categories sorted by id, and objects by image id."""
    if not isinstance(contents, dict):
        raise UserError(
            "expected `images`, `categories` and `annotations`; this may be a results file"
        )
    images = _checked_list(contents, "images", "file_name")
    categories = _checked_list(contents, "categories", "name")
    if not all(type(category["id"]) is int for category in categories):
        raise UserError("a category's id must be an integer")
    categories.sort(key=lambda category: category["id"])
    if not isinstance(contents.get("annotations"), list):
        return images, categories, None
    # Roboflow adds the project as a first, unused category that is the parent of all others.
    is_parent = {c.get("supercategory") == categories[0]["name"] for c in categories[1:]} == {True}
    used = (isinstance(e, dict) and e.get("category_id") for e in contents["annotations"])
    if is_parent and categories[0]["id"] not in used:
        del categories[0]
    index_of = {category["id"]: index for index, category in enumerate(categories)}
    objects: dict[Any, list[Any]] = {image["id"]: [] for image in images}
    for number, entry in enumerate(contents["annotations"], start=1):
        try:
            left, top, width, height = box = list(map(float, entry["bbox"]))
            if min(width, height) < 0 or not all(math.fabs(each) < 1e9 for each in box):
                raise ValueError
            row = (left, top, left + width, top + height, index_of[entry["category_id"]])
            image_objects = objects[entry["image_id"]]
            is_crowd = int(entry.get("iscrowd") or 0) != 0
            if width and height:
                image_objects.append((*row, is_crowd))
        except (KeyError, TypeError, ValueError, OverflowError):
            raise UserError(
                f"annotation {number:,} needs a `bbox` of left, top, width and height, and an "
                f"`image_id` and a `category_id` that are listed: {json.dumps(entry)[:200]}"
            ) from None
    return images, categories, objects


def _checked_list(contents: Mapping[str, Any], name: str, key: str) -> list[Any]:
    entries = contents.get(name)
    if not (entries and isinstance(entries, list)):
        raise UserError(f"it lists no `{name}`")
    if not all(
        isinstance(e, dict) and e.get(key) not in (None, "") and type(e.get("id")) in (int, str)
        for e in entries
    ):
        raise UserError(f"each of its `{name}` needs an `id` and a `{key}`")
    if len({entry["id"] for entry in entries}) < len(entries):
        raise UserError(f"two of its `{name}` have the same id")
    return entries
