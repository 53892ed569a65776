"""A folder for each class."""

import hashlib
import os
import re
import unicodedata
from pathlib import Path

import numpy as np
from PIL import Image

from runner import (
    MissingData,
    UserError,
    ValidationFraction,
    hash_split,
    is_image_file,
    list_folder,
    list_images,
    notice,
    read_image,
    warn,
)
from runner_classify.datasets.base import INFERENCE, TRAINING, ClassificationDataset

_TRAINING_PARTS = (r"(.*[_-])?train(ing)?\d*",)
#: The first that is there wins.
_VALIDATION_PARTS = (r"(.*[_-])?(val|valid|validation|eval)\d*", r"(.*[_-])?test(ing)?\d*")
#: What macOS and Synology leave among the folders.
_LITTER = ("__MACOSX", "@eaDir")


class ImageFolder(ClassificationDataset):
    """A folder for each class, with its pictures at any depth. For inference, any pictures.

    Args:
        root: The folder of the classes' folders, or the one that holds train/ and val/.
        validation_share: This share of each class is kept out of training, and is all that
            validation takes.
    """

    def __init__(
        self,
        root: Path | None = None,
        validation_share: ValidationFraction = 0.0,
        slot: str = TRAINING,
    ) -> None:
        if root is None:
            raise MissingData("name the folder of pictures", parameter="root")
        root = Path(root)
        if not root.exists():
            raise MissingData(f"{root} does not exist", parameter="root")
        if slot == INFERENCE:
            if validation_share:
                raise UserError("inference takes all pictures", parameter="validation_share")
            self._root = root if root.is_dir() else root.parent
            by_class = {"": list_images(root) if root.is_dir() else [root.name]}
            if not by_class[""]:
                raise UserError(f"{root} holds no pictures", parameter="root")
        else:
            self._root = _part(root, slot == TRAINING or bool(validation_share))
            by_class = _by_class(self._root)
            # A hash, since checkpoints keep this and are handed on.
            label = f"folder {hashlib.sha256(os.fsencode(self._root.resolve())).hexdigest()[:12]}"
            if validation_share:
                by_class = {
                    name: hash_split(files, validation_share, slot == TRAINING)
                    for name, files in by_class.items()
                }
                label += "/kept" if slot == TRAINING else "/held out"
            self.covers = (label,)
        # One array, since each worker would end up with its own copy of a million strings.
        self._files = np.array([os.fsencode(file) for each in by_class.values() for file in each])
        labels = np.repeat(np.arange(len(by_class)), [*map(len, by_class.values())])
        super().__init__([] if slot == INFERENCE else [*by_class], labels)

    def picture(self, index: int) -> Image.Image:
        return read_image(self._root / self.file_name(index))

    def file_name(self, index: int) -> str:
        """From the root."""
        return os.fsdecode(self._files[index])


def validation_folder(root: Path) -> Path | None:
    """The one that goes with a training root: inside it, or beside a root called train."""
    folder = root.parent if re.fullmatch(_TRAINING_PARTS[0], root.name, re.IGNORECASE) else root
    return _child(folder, _VALIDATION_PARTS) if _child(folder, _TRAINING_PARTS) else None


def _child(folder: Path, forms: tuple[str, ...]) -> Path | None:
    names = list_folder(folder)
    found = (folder / n for form in forms for n in names if re.fullmatch(form, n, re.IGNORECASE))
    # "train" is also a class, beside "car" and "boat". Then it holds pictures, and no folders.
    return next(
        (f for f in found if any((f / name).is_dir() for name in list_folder(f)[:100])), None
    )


def _part(root: Path, trains: bool) -> Path:
    if not root.is_dir():
        raise UserError(f"{root} is a file, not a folder", parameter="root")
    training, validation = _child(root, _TRAINING_PARTS), _child(root, _VALIDATION_PARTS)
    if not (training or validation):
        return root
    if not (training and validation):
        _refuse_classes_beside(training or validation or root)
    part = training if trains else validation
    if part is None:
        wanted = "train" if trains else "val"
        raise UserError(f"{root} has no {wanted}/ with classes; name the folder itself", "root")
    notice(f"Found the data in {part}")
    return part


def _refuse_classes_beside(part: Path) -> None:
    known = "|".join((*_TRAINING_PARTS, *_VALIDATION_PARTS, *_LITTER))
    for other in (part.parent / name for name in list_folder(part.parent)):
        if other.is_dir() and not re.fullmatch(known, other.name, re.I) and list_images(other):
            raise UserError(
                f"{part.name} may be a class beside {other.name}, or hold the classes; name {part} "
                "itself, or rename the class",
                parameter="root",
            )


def _by_class(root: Path) -> dict[str, list[str]]:
    """In the order of their names' letters, as torchvision numbers them."""
    names = [name for name in sorted(list_folder(root)) if name not in _LITTER]
    by_class: dict[str, list[str]] = {}
    for name in (name for name in names if (root / name).is_dir()):
        if files := [f"{name}/{file}" for file in list_images(root / name)]:
            # macOS stores accents apart from their letters.
            by_class.setdefault(unicodedata.normalize("NFC", name), []).extend(files)
        else:
            warn(f"{root / name} holds no pictures, so it is no class")
    loose = [name for name in names if is_image_file(name) and (root / name).is_file()]
    if not by_class:
        advice = "; for pictures without classes, use --inference" * bool(loose)
        raise UserError(f"{root} has no folder of pictures for each class{advice}", "root")
    if loose:
        warn(f"pictures outside of a class's folder are left out, such as {root / loose[0]}")
    return by_class
