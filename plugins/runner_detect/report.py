"""What `--evaluate` adds for detection: each class's scores."""

from pathlib import Path
from typing import Any

from runner import write_image, write_table
from runner_detect.metrics import MeanAP50
from runner_detect.viz import class_name

_COLUMNS = ("objects", "precision", "recall", "F1", "AP50", "AP")


class DetectionReport(MeanAP50):
    def scores(self) -> dict[str, float]:
        return {}

    def finish(self, folder: Path, dataset: Any) -> None:
        rows = (
            (
                number,
                class_name(number, self.classes),
                *(round(getattr(each, c), 4) for c in _COLUMNS),
            )
            for number, each in self.by_class().items()
        )
        write_table(folder / "classes.csv", [("index", "class", *_COLUMNS), *rows])
        for picture in self.draw_images().values():
            write_image(folder / "classes.png", picture)
