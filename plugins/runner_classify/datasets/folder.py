"""ImageFolder: a dataset with one folder of images for each class."""

import hashlib
import os
import re
import unicodedata
from pathlib import Path

import numpy as np
from PIL import Image

from runner import (
    ImageReader,
    MissingData,
    UserError,
    ValidationFraction,
    describe_contents,
    hash_split,
    is_image_file,
    list_folder,
    list_images,
    notice,
    renamed,
    warn,
)
from runner_classify.datasets.base import INFERENCE, TRAINING, ClassificationDataset

_TRAINING_PATTERNS = (r"(.*[_-])?train(ing)?\d*",)
#: Folder names that mark a validation split, in order of preference.
_VALIDATION_PATTERNS = (r"(.*[_-])?(val|valid|validation|eval)\d*", r"(.*[_-])?test(ing)?\d*")
#: Folders that macOS and Synology add.
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")


@renamed(validation_share="validation_fraction")
class ImageFolder(ClassificationDataset):
    """One folder per class, with its images at any depth. For inference, any folder of images.

    Args:
        root: The folder that holds the class folders, or the one that holds train/ and val/.
        validation_fraction: Hold this fraction of each class out of training, and validate on it.
        unlabelled: Read any folder of images without labels, as for --strategy Distill.
    """

    _image_reader = ImageReader()

    def __init__(
        self,
        root: Path | None = None,
        validation_fraction: ValidationFraction = 0.0,
        slot: str = TRAINING,
        unlabelled: bool = False,
    ) -> None:
        if root is None:
            raise MissingData("name the folder of images", parameter="root")
        root = Path(root)
        if not root.exists():
            raise MissingData(f"{root} does not exist", parameter="root")
        if slot == INFERENCE:
            if validation_fraction:
                raise UserError("inference uses all images", parameter="validation_fraction")
            self._root = root if root.is_dir() else root.parent
            by_class = {"": _all_files(root) if root.is_dir() else [root.name]}
        else:
            self._root = _split_folder(root, slot == TRAINING or bool(validation_fraction))
            by_class = {"": _all_files(self._root)} if unlabelled else _files_by_class(self._root)
            # The path is hashed for privacy, since checkpoints store this label and get shared.
            label = f"folder {hashlib.sha256(os.fsencode(self._root.resolve())).hexdigest()[:12]}"
            if validation_fraction:
                by_class = {
                    name: hash_split(files, validation_fraction, slot == TRAINING)
                    for name, files in by_class.items()
                }
                label += "/kept" if slot == TRAINING else "/held out"
            self.covers = (label,)
        # An array, unlike a list of strings, is not copied into each DataLoader worker's memory.
        self._files = np.array([os.fsencode(file) for files in by_class.values() for file in files])
        labels = np.repeat(np.arange(len(by_class)), [len(files) for files in by_class.values()])
        super().__init__([] if slot == INFERENCE or unlabelled else list(by_class), labels)

    def load_image(self, index: int) -> Image.Image:
        return self._image_reader.read_image(self.source_file(index))

    def use_reader(self, reader: ImageReader) -> None:
        self._image_reader = reader

    def source_file(self, index: int) -> Path:
        return self._root / self.file_name(index)

    def file_name(self, index: int) -> str:
        """Return an image's path relative to the root."""
        return os.fsdecode(self._files[index])


def validation_folder(root: Path) -> Path | None:
    """Find the validation folder: beside `root` if `root` is named train/, or else inside it."""
    folder = root.parent if re.fullmatch(_TRAINING_PATTERNS[0], root.name, re.IGNORECASE) else root
    if not _find_split(folder, _TRAINING_PATTERNS):
        return None
    return _find_split(folder, _VALIDATION_PATTERNS)


def _find_split(folder: Path, patterns: tuple[str, ...]) -> Path | None:
    """Return the first subfolder whose name matches a pattern and that has subfolders too."""
    names = list_folder(folder)
    for pattern in patterns:
        for split in (folder / n for n in names if re.fullmatch(pattern, n, re.IGNORECASE)):
            # "train" can be a class, beside "car" and "boat". Then it holds only images.
            if any((split / name).is_dir() for name in list_folder(split)[:100]):
                return split
    return None


def _split_folder(root: Path, for_training: bool) -> Path:
    """Return the train/ or val/ folder inside `root`, or `root` itself if it has neither."""
    if not root.is_dir():
        raise UserError(f"{root} is a file, not a folder", parameter="root")
    training = _find_split(root, _TRAINING_PATTERNS)
    validation = _find_split(root, _VALIDATION_PATTERNS)
    if not (training or validation):
        return root
    if not (training and validation):
        _check_no_classes_beside(training or validation or root)
    split = training if for_training else validation
    if split is None:
        wanted = "train" if for_training else "val"
        raise UserError(f"{root} has no {wanted}/ with classes; name the folder itself", "root")
    notice(f"Found the data in {split}")
    return split


def _check_no_classes_beside(split: Path) -> None:
    """Raise `UserError` if a lone train/ or val/ folder may be a class instead of a split.

    That is the case when other folders of images are beside it.
    """
    known = "|".join((*_TRAINING_PATTERNS, *_VALIDATION_PATTERNS, *_SYSTEM_FOLDERS))
    for other in (split.parent / name for name in list_folder(split.parent)):
        if other.is_dir() and not re.fullmatch(known, other.name, re.I) and list_images(other):
            raise UserError(
                f"{split.name} may be a class beside {other.name}, or hold the classes; name "
                f"{split} itself, or rename the class",
                parameter="root",
            )


def _all_files(root: Path) -> list[str]:
    if not (files := list_images(root)):
        raise UserError(f"{root} holds no images; it has {describe_contents(root)}", "root")
    return files


def _files_by_class(root: Path) -> dict[str, list[str]]:
    """List each class's images. The classes are sorted by name, as torchvision numbers them."""
    names = [name for name in sorted(list_folder(root)) if name not in _SYSTEM_FOLDERS]
    by_class: dict[str, list[str]] = {}
    for name in names:
        if not (root / name).is_dir():
            continue
        if files := [f"{name}/{file}" for file in list_images(root / name)]:
            # NFC makes names match across systems: macOS stores accents as separate characters.
            by_class.setdefault(unicodedata.normalize("NFC", name), []).extend(files)
        else:
            contents = describe_contents(root / name)
            warn(f"{root / name} holds no images, so it is not a class (it has {contents})")
    unlabelled = [name for name in names if is_image_file(name) and (root / name).is_file()]
    if not by_class:
        message = f"{root} does not have a folder of images for each class"
        if unlabelled:
            message += (
                "; for images without classes, use --inference or --training_dataset_unlabelled"
            )
        raise UserError(message, parameter="root")
    if unlabelled:
        warn(f"images outside the class folders are skipped, such as {root / unlabelled[0]}")
    return by_class
