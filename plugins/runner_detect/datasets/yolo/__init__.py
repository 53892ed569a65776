"""Pictures with a text file of labels each."""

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
    read_image,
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


class YoloDataset(DetectionDataset):
    """YOLO's layout: a line of class, centre and size for each object. For inference, any pictures.

    Args:
        root: A data.yaml, a Darknet .data, a list of pictures, or a folder with images/ and
            labels/.
        validation_share: This share of the training pictures is kept out of training, and is all
            that validation takes.
    """

    def __init__(
        self,
        root: Path | None = None,
        validation_share: ValidationFraction = 0.0,
        slot: str = TRAINING,
    ) -> None:
        root = require_root(root)
        self._is_labelled = slot != INFERENCE
        if slot == INFERENCE and root.suffix.lower() not in CONFIG_SUFFIXES:
            super().__init__(_pictures([root]), [], [])
            return
        layout = find_layout(root)
        takes_training = slot == TRAINING or validation_share
        sources = layout.training if takes_training else layout.validation or layout.only
        if not sources:
            part = "training" if takes_training else "validation"
            cause = layout.absent.get(part, f"{root} has no part for {part}")
            if part == "validation" and layout.training and slot != INFERENCE:
                cause += "; --training_dataset_validation_share 0.2 holds out training pictures"
            raise UserError(cause, parameter="root")
        paths = _pictures(sources)
        if sources != [root]:
            notice(f"Found the data in {format_names([*map(str, sources)])}")
        if validation_share and len(paths) < 2:
            if slot != TRAINING:
                raise UserError("a single picture cannot be split", parameter="validation_share")
            warn("a single picture cannot be split, so none is held out for validation")
        elif validation_share:
            paths = hash_split(paths, validation_share, slot == TRAINING, lambda path: path.name)
        if slot == INFERENCE:
            super().__init__(paths, [], [])
            return
        files = [*map(label_file, paths)]
        if not any(files):
            raise UserError(
                f"no picture in {sources[0]} has a label file, in labels/ or beside it; "
                + _advice(root, paths[0], slot),
                parameter="root",
            )
        if bare := files.count(None):
            notice(f"{bare:,} of {len(files):,} pictures have no label file, and so no objects")
        count = len(layout.names) if layout.names else None
        objects = [read_labels(file, count, layout.has_keypoints) for file in files]
        highest = max(int(each[:, CLASS].max(initial=0)) for each in objects)
        super().__init__(paths, layout.names or default_names(highest + 1), objects)

    def __getitem__(self, index: int) -> tuple[Image.Image, np.ndarray | None]:
        picture = read_image(self.path(index))
        if not self._is_labelled:
            return picture, None
        objects = self.objects(index)
        objects[:, :4] *= picture.size * 2
        return picture, objects


def has_validation_split(root: Path, share: float) -> bool:
    """True also if it is named and absent, which the validation set then reports."""
    layout = find_layout(root)
    if share:
        pictures = (path for source in layout.training for path in _listed(source))
        return len([*islice(pictures, 2)]) == 2
    return bool(layout.validation) or "validation" in layout.absent


def _advice(root: Path, picture: Path, slot: str) -> str:
    if picture.with_suffix(".xml").exists():
        return "Pascal VOC's XML is not read, so export the labels as YOLO or COCO"
    if annotation_files(root) != {"": []}:
        return f"for COCO's JSON, add --{slot} CocoDetection"
    return "for pictures without labels, use --inference"


def _pictures(sources: list[Path]) -> list[Path]:
    paths = [path for source in sources for path in _listed(source)]
    if not paths:
        raise UserError(f"{sources[0]} holds no pictures", parameter="root")
    return paths


def _listed(source: Path) -> Iterator[Path]:
    if source.is_dir():
        yield from (source / name for name in list_images(source))
    elif is_image_file(source.name):
        yield source
    elif source.suffix.lower() in (".txt", ".list"):
        finder = PathFinder(source)
        for number, line in read_lines(source):
            if not line.startswith("#"):
                yield finder.find(line, f"{source}, line {number}", warns_once=True)
    else:
        raise UserError(f"{source} is no folder, picture or list of pictures", parameter="root")
