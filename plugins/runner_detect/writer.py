"""Inference output: pictures with their boxes, and COCO's JSON."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from torch import Tensor

from runner import Batch, RowCollector, atomic_write, format_names, notice, write_image
from runner_detect import coco_classes
from runner_detect.targets import parse_item
from runner_detect.transforms import to_original_pixels
from runner_detect.viz import draw_detections


class DetectionWriter:
    def __init__(
        self, stem: Path, dataset: Any, classes: list[str], shown_score: float, draws: bool
    ) -> None:
        self.folders = [Path(f"{stem}-detections")]
        self._dataset, self._classes, self._shown_score = dataset, classes, shown_score
        self._notes, self._draws = RowCollector(self.folders[0]), draws

    def write(self, prediction: Tensor, batch: Batch) -> None:
        rows, placements = [], batch.extras["placement"].cpu()
        for index, found, placement in zip(
            batch.indices, prediction.cpu(), placements, strict=True
        ):
            found = to_original_pixels(found[found[:, 4] > 0], placement)
            found = found[(found[:, 2:4] > found[:, :2]).all(1)]  # not those in the margins
            rows.append([placement[4:].tolist(), found.tolist()])
            if self._draws:
                picture = parse_item(self._dataset[index], None).picture
                drawn = draw_detections(picture, found, self._classes, self._shown_score)
                write_image(self._picture_path(index), drawn)
        self._notes.add(batch.indices, rows)

    def finish(self, indices: list[int]) -> None:
        image_ids, class_ids = self._image_ids(), self._class_ids()
        images, results = [], []
        with self._notes.joined(indices) as rows:
            for index, ((width, height), found) in zip(indices, rows, strict=True):
                number = image_ids[index]
                name = self._file_name(index)
                images.append({"id": number, "file_name": name, "width": width, "height": height})
                for left, top, right, bottom, score, label in found:
                    box = [round(n, 2) for n in (left, top, right - left, bottom - top)]
                    result = {"image_id": number, "category_id": class_ids[int(label)]}
                    results.append(result | {"bbox": box, "score": round(score, 5)})
            kinds = [
                {"id": n, "name": name} for n, name in zip(class_ids, self._classes, strict=True)
            ]
            ending = "" if len(indices) == len(self._dataset) else "-partial"
            index_file = {"info": {}, "images": images, "categories": kinds, "annotations": []}
            for name, contents in (("images", index_file), ("detections", results)):
                with atomic_write(self.folders[0] / f"{name}{ending}.json") as file:
                    file.write(json.dumps(contents).encode() + b"\n")
        shown = (row for _, found in rows for row in found if row[4] >= self._shown_score)
        counts = Counter(self._classes[int(row[5])] for row in shown)
        listed = format_names([f"{count:,} {name}" for name, count in counts.most_common()])
        notice(f"With a score of {self._shown_score:g} or more: {listed or 'nothing'}")

    def _file_name(self, index: int) -> str:
        has_files = hasattr(self._dataset, "file_name")
        return str(self._dataset.file_name(index)) if has_files else f"{index:06d}"

    def _picture_path(self, index: int) -> Path:
        """a.png becomes a.png.jpg, since there may be an a.jpg too. None leaves the folder."""
        parts = [p for p in PurePosixPath(self._file_name(index)).parts if p.strip("./")]
        path = self.folders[0].joinpath("pictures", *parts)
        return path if path.suffix.lower() in (".jpg", ".jpeg") else Path(f"{path}.jpg")

    def _image_ids(self) -> Sequence[Any]:
        """The dataset's own; or the files' names if they are numbers, as COCO's are."""
        if hasattr(self._dataset, "image_ids"):
            return list(self._dataset.image_ids)
        stems = [PurePosixPath(self._file_name(n)).stem for n in range(len(self._dataset))]
        numbers = [int(stem) for stem in stems if stem.isdecimal() and len(stem) < 16]
        return numbers if len({*numbers}) == len(stems) else range(1, len(stems) + 1)

    def _class_ids(self) -> list[int]:
        own = {
            coco_classes.canonical_name(k): n
            for k, n in getattr(self._dataset, "category_ids", {}).items()
        }
        if own:  # a class that the dataset lacks gets an id that it does not use
            spare = max(own.values()) + 1
            return [
                own.get(coco_classes.canonical_name(name), spare + n)
                for n, name in enumerate(self._classes)
            ]
        return (
            coco_classes.IDS
            if coco_classes.is_coco(self._classes)
            else [*range(len(self._classes))]
        )
