"""The output of `--inference` for classification."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from runner import Batch, RowCollector, VisionDatasetHooks, hooks_of, is_stream, write_table
from runner_classify.viz import class_name


class ClassWriter:
    """Writes predictions.csv, with the `top_k` most likely classes of each image."""

    def __init__(self, stem: Path, dataset: Any, classes: Sequence[str] | None, top_k: int) -> None:
        self.folders = [Path(f"{stem}-classes")]
        self._dataset, self._classes, self._top_k = dataset, classes, top_k
        self._collector = RowCollector(self.folders[0])

    def write(self, prediction: Tensor, batch: Batch) -> None:
        probabilities, labels = prediction.softmax(1).topk(min(self._top_k, prediction.shape[1]))
        rows = list(zip(labels.tolist(), probabilities.tolist(), strict=True))
        self._collector.add(batch.indices, rows)

    def finish(self, indices: list[int]) -> None:
        with self._collector.joined(indices) as results:
            header = ["file"]
            for rank in range(1, len(results[0][0]) + 1):
                header += [f"class{rank}", f"probability{rank}"]
            rows = [self._row(i, *result) for i, result in zip(indices, results, strict=True)]
            is_whole = is_stream(self._dataset) or len(indices) == len(self._dataset)
            name = "predictions" if is_whole else "predictions-partial"
            write_table(self.folders[0] / f"{name}.csv", [header, *rows])

    def _row(self, index: int, labels: list[int], probabilities: list[float]) -> list[Any]:
        file_name = hooks_of(self._dataset, VisionDatasetHooks).file_name
        row: list[Any] = [str(file_name(index)) if file_name else index]
        for label, probability in zip(labels, probabilities, strict=True):
            row += [class_name(label, self._classes), f"{probability:.6f}"]
        return row
