"""The output of `--inference` for detection."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from torch import Tensor

from runner import (
    Batch,
    RowCollector,
    VisionDatasetHooks,
    atomic_write,
    format_names,
    hooks_of,
    is_stream,
    notice,
    warn,
    write_image,
)
from runner_detect import coco_classes
from runner_detect.coco_classes import canonical_name
from runner_detect.hooks import DetectionDatasetHooks
from runner_detect.targets import parse_item
from runner_detect.transforms import detections_in_image
from runner_detect.viz import ClassColours, draw_detections


class DetectionWriter:
    """Writes detections.json and images.json in COCO's format, and each image with its boxes."""

    def __init__(
        self, stem: Path, dataset: Any, classes: list[str], threshold: float, save_images: bool
    ) -> None:
        self.folders = [Path(f"{stem}-detections")]
        self._dataset, self._classes, self._threshold = dataset, classes, threshold
        self._collector, self._save_images = RowCollector(self.folders[0]), save_images
        self._colours = ClassColours()

    def write(self, prediction: Tensor, batch: Batch) -> None:
        results, placements = [], batch.extras["placement"].cpu()
        for index, rows, placement in zip(batch.indices, prediction.cpu(), placements, strict=True):
            rows = detections_in_image(rows, placement)
            results.append([placement[4:].tolist(), rows.tolist()])
            if self._save_images and is_stream(self._dataset):
                warn("no images are drawn, since a stream's cannot be read a second time")
            elif self._save_images:
                image = parse_item(self._dataset[index], None).image
                drawn = draw_detections(image, rows, self._classes, self._threshold, self._colours)
                write_image(self._image_path(index), drawn)
        self._collector.add(batch.indices, results)

    def finish(self, indices: list[int]) -> None:
        image_ids, category_ids = self._image_ids(indices), self._category_ids()
        images, detections = [], []
        counts: Counter[str] = Counter()
        with self._collector.joined(indices) as results:
            for index, ((width, height), rows) in zip(indices, results, strict=True):
                image_id, name = image_ids[index], self._file_name(index)
                images.append({"id": image_id, "file_name": name, "width": width, "height": height})
                for left, top, right, bottom, score, label in rows:
                    box = [round(value, 2) for value in (left, top, right - left, bottom - top)]
                    ids = {"image_id": image_id, "category_id": category_ids[int(label)]}
                    detections.append(ids | {"bbox": box, "score": round(score, 5)})
                    if score >= self._threshold:
                        counts[self._classes[int(label)]] += 1
            pairs = zip(category_ids, self._classes, strict=True)
            categories = [{"id": category_id, "name": name} for category_id, name in pairs]
            listing = {"info": {}, "images": images, "categories": categories, "annotations": []}
            is_whole = is_stream(self._dataset) or len(indices) == len(self._dataset)
            suffix = "" if is_whole else "-partial"
            for name, contents in (("images", listing), ("detections", detections)):
                with atomic_write(self.folders[0] / f"{name}{suffix}.json") as file:
                    file.write(json.dumps(contents).encode() + b"\n")
        summary = format_names([f"{count:,} {name}" for name, count in counts.most_common()])
        notice(f"Detections with a score of {self._threshold:g} or more: {summary or 'none'}")

    def _file_name(self, index: int) -> str:
        file_name = hooks_of(self._dataset, VisionDatasetHooks).file_name
        return str(file_name(index)) if file_name else f"{index:06d}"

    def _image_path(self, index: int) -> Path:
        """Return where to save a drawn image. The path never leaves the output folder.

        ".jpg" is appended (a.png becomes a.png.jpg), so that a.png and a.jpg do not collide.
        """
        parts = [part for part in PurePosixPath(self._file_name(index)).parts if part.strip("./")]
        path = self.folders[0].joinpath("pictures", *parts)
        return path if path.suffix.lower() in (".jpg", ".jpeg") else Path(f"{path}.jpg")

    def _image_ids(self, indices: list[int]) -> Sequence[Any]:
        """Return each image's id: the dataset's own, else its numeric file name, else 1, 2, ..."""
        given = hooks_of(self._dataset, DetectionDatasetHooks).image_ids
        if given is not None:
            return list(given)
        if is_stream(self._dataset):
            return range(1, max(indices) + 2)
        stems = [PurePosixPath(self._file_name(n)).stem for n in range(len(self._dataset))]
        numbers = [int(stem) for stem in stems if stem.isdecimal() and len(stem) < 16]
        return numbers if len(set(numbers)) == len(stems) else range(1, len(stems) + 1)

    def _category_ids(self) -> list[int]:
        """Return each class's `category_id`: the dataset's own, else COCO's, else its index."""
        given = hooks_of(self._dataset, DetectionDatasetHooks).category_ids
        ids = {canonical_name(name): category_id for name, category_id in given.items()}
        if ids:
            unused = max(ids.values()) + 1  # for classes that the dataset does not have
            names = map(canonical_name, self._classes)
            return [ids.get(name, unused + index) for index, name in enumerate(names)]
        if coco_classes.is_coco(self._classes):
            return coco_classes.IDS
        return list(range(len(self._classes)))
