"""The report that `--evaluate` writes for detection."""

from pathlib import Path
from typing import Any

from runner import write_image, write_table
from runner_detect.metrics import MeanAP50
from runner_detect.viz import class_name

_COLUMNS = ("objects", "precision", "recall", "F1", "AP50", "AP")


class DetectionReport(MeanAP50):
    """Writes each class's scores to classes.csv, and a bar chart of them to classes.png."""

    def scores(self) -> dict[str, float]:
        return {}

    def finish(self, folder: Path, dataset: Any) -> None:
        rows: list[tuple[Any, ...]] = [("index", "class", *_COLUMNS)]
        for label, scores in self.by_class().items():
            values = [round(getattr(scores, column), 4) for column in _COLUMNS]
            rows.append((label, class_name(label, self.classes), *values))
        write_table(folder / "classes.csv", rows)
        for image in self.draw_images().values():
            write_image(folder / "classes.png", image)
