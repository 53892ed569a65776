"""YoloDataset: images that each have a text file of labels."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from runner import (
    UserError,
    ValidationFraction,
    format_names,
    hash_split,
    is_image_file,
    list_images,
    notice,
    renamed,
    warn,
)
from runner_detect.classes import default_names
from runner_detect.datasets.base import INFERENCE, TRAINING, DetectionDataset, require_root
from runner_detect.datasets.coco import annotation_files
from runner_detect.datasets.yolo.labels import label_file, read_labels
from runner_detect.datasets.yolo.layout import CONFIG_SUFFIXES, find_layout
from runner_detect.datasets.yolo.paths import PathFinder
from runner_detect.targets import CLASS
from runner_detect.text_files import read_lines


@renamed(validation_share="validation_fraction")
class YoloDataset(DetectionDataset):
    """A dataset in YOLO's format, with a label file for each image. Inference needs no labels.

    Args:
        root: A data.yaml, a Darknet .data, a list of images, or a folder with images/ and
            labels/.
        validation_fraction: Hold this fraction of the training images out, and validate on it.
        unlabelled: Read the images without labels, as for --strategy Distill.
    """

    def __init__(
        self,
        root: Path | None = None,
        validation_fraction: ValidationFraction = 0.0,
        slot: str = TRAINING,
        unlabelled: bool = False,
    ) -> None:
        root = require_root(root)
        self._is_labelled = slot != INFERENCE and not unlabelled
        if slot == INFERENCE and root.suffix.lower() not in CONFIG_SUFFIXES:
            super().__init__(_list_all([root]), [], [])
            return
        layout = find_layout(root)
        reads_training = slot == TRAINING or validation_fraction
        sources = layout.training if reads_training else layout.validation or layout.unsplit
        if not sources:
            split = "training" if reads_training else "validation"
            cause = layout.missing.get(split, f"{root} has no {split} split")
            if split == "validation" and layout.training and slot != INFERENCE:
                cause += "; --training_dataset_validation_fraction 0.2 holds out training images"
            raise UserError(cause, parameter="root")
        paths = _list_all(sources)
        if sources != [root]:
            notice(f"Found the data in {format_names(list(map(str, sources)))}")
        if validation_fraction and len(paths) < 2:
            if slot != TRAINING:
                raise UserError("a single image cannot be split", parameter="validation_fraction")
            warn("a single image cannot be split, so none is held out for validation")
        elif validation_fraction:
            paths = hash_split(paths, validation_fraction, slot == TRAINING, lambda path: path.name)
        if not self._is_labelled:
            super().__init__(paths, [], [])
            return
        files = [label_file(path) for path in paths]
        if not any(files):
            raise UserError(
                f"no image in {sources[0]} has a label file, in labels/ or beside it; "
                + _missing_labels_advice(root, paths[0], slot),
                parameter="root",
            )
        if num_unlabelled := files.count(None):
            notice(f"{num_unlabelled:,} of {len(files):,} images have no label file, so no objects")
        num_classes = len(layout.names) if layout.names else None
        objects = [read_labels(file, num_classes, layout.has_keypoints) for file in files]
        highest = max(int(each[:, CLASS].max(initial=0)) for each in objects)
        super().__init__(paths, layout.names or default_names(highest + 1), objects)

    def __getitem__(self, index: int) -> tuple[Image.Image, np.ndarray | None]:
        image = self._image_reader.read_image(self.path(index))
        if not self._is_labelled:
            return image, None
        objects = self.objects(index)
        objects[:, :4] *= (image.width, image.height, image.width, image.height)
        return image, objects


def has_validation_split(root: Path, fraction: float) -> bool:
    """Tell whether `root` has data to validate on, or enough images to hold out `fraction`.

    A split that the config names but that does not exist counts too, so that loading it reports
    the error.
    """
    layout = find_layout(root)
    if fraction:
        images = (path for source in layout.training for path in _list_source(source))
        return len(list(islice(images, 2))) == 2
    return bool(layout.validation) or "validation" in layout.missing


def has_validation_labels(root: Path) -> bool:
    """Tell whether any image of `root`'s validation split has a label file."""
    sources = find_layout(root).validation
    return any(label_file(path) for source in sources for path in _list_source(source))


def _missing_labels_advice(root: Path, image: Path, slot: str) -> str:
    if image.with_suffix(".xml").exists():
        return "Pascal VOC's XML is not read, so export the labels as YOLO or COCO"
    if annotation_files(root) != {"": []}:
        return f"for COCO's JSON, add --{slot} CocoDetection"
    return "for images without labels, use --inference or --training_dataset_unlabelled"


def _list_all(sources: list[Path]) -> list[Path]:
    paths = [path for source in sources for path in _list_source(source)]
    if not paths:
        raise UserError(f"{sources[0]} holds no images", parameter="root")
    return paths


def _list_source(source: Path) -> Iterator[Path]:
    """Yield the images of a folder, a list file or a single image file."""
    if source.is_dir():
        yield from (source / name for name in list_images(source))
    elif is_image_file(source.name):
        yield source
    elif source.suffix.lower() in (".txt", ".list"):
        finder = PathFinder(source)
        for number, line in read_lines(source):
            if not line.startswith("#"):
                yield finder.find(line, f"{source}, line {number}", warn_once=True)
    else:
        raise UserError(f"{source} is not a folder, an image or a list of images", parameter="root")
