"""Inference output: a CSV of each picture's likeliest classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from runner import Batch, RowCollector, write_table
from runner_classify.viz import class_name


class ClassWriter:
    def __init__(self, stem: Path, dataset: Any, classes: Sequence[str] | None, top: int) -> None:
        self.folders = [Path(f"{stem}-classes")]
        self._dataset, self._classes, self._top = dataset, classes, top
        self._notes = RowCollector(self.folders[0])

    def write(self, prediction: Tensor, batch: Batch) -> None:
        chances, numbers = prediction.softmax(1).topk(min(self._top, prediction.shape[1]))
        self._notes.add(batch.indices, [*zip(numbers.tolist(), chances.tolist(), strict=True)])

    def finish(self, indices: list[int]) -> None:
        with self._notes.joined(indices) as found:
            places = range(1, len(found[0][0]) + 1)
            header = ["file", *(f"{word}{n}" for n in places for word in ("class", "probability"))]
            pairs = zip(indices, found, strict=True)
            rows = ([self._file(index), *self._cells(*row)] for index, row in pairs)
            name = "predictions" if len(indices) == len(self._dataset) else "predictions-partial"
            write_table(self.folders[0] / f"{name}.csv", [header, *rows])

    def _file(self, index: int) -> str | int:
        has_files = hasattr(self._dataset, "file_name")
        return str(self._dataset.file_name(index)) if has_files else index

    def _cells(self, numbers: list[int], chances: list[float]) -> list[Any]:
        pairs = zip(numbers, chances, strict=True)
        return [cell for n, p in pairs for cell in (class_name(n, self._classes), f"{p:.6f}")]
