"""Inference output: a CSV of each picture's likeliest classes."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from runner import Batch, UserError, write_table
from runner_classify.drawing import name_of


class ClassWriter:
    """Each process notes its rows in a hidden file, and the first one joins them at the end."""

    def __init__(self, stem: Path, dataset: Any, classes: Sequence[str] | None, top: int) -> None:
        self.folders = [Path(f"{stem}-classes")]
        self._dataset, self._classes, self._top = dataset, classes, top
        self._notes: Path | None = None

    def write(self, prediction: Tensor, batch: Batch) -> None:
        chances, numbers = prediction.softmax(1).topk(min(self._top, prediction.shape[1]))
        rows = zip(batch.indices, numbers.tolist(), chances.tolist(), strict=True)
        mode = "a" if self._notes else "w"
        self._notes = self._notes or self.folders[0] / f".from-{batch.indices[0]}.jsonl"
        try:
            self._notes.parent.mkdir(parents=True, exist_ok=True)
            with self._notes.open(mode) as file:
                file.writelines(f"{json.dumps(row)}\n" for row in rows)
        except OSError as error:
            raise UserError(f"cannot write {self._notes}: {error.strerror}") from None

    def finish(self, indices: list[int]) -> None:
        notes = sorted(self.folders[0].glob(".from-*.jsonl"), key=lambda path: path.stat().st_mtime)
        lines = (line for path in notes for line in path.read_text().splitlines(keepends=True))
        found = {row[0]: row[1:] for row in (json.loads(ln) for ln in lines if ln.endswith("\n"))}
        if len(found.keys() & indices) < len(indices):
            raise UserError(f"{self.folders[0]} lacks some processes' rows; they must all share it")
        places = range(1, len(found[indices[0]][0]) + 1)
        header = ["file", *(f"{word}{n}" for n in places for word in ("class", "probability"))]
        rows = ([self._file(index), *self._cells(*found[index])] for index in indices)
        name = "predictions" if len(indices) == len(self._dataset) else "predictions-partial"
        write_table(self.folders[0] / f"{name}.csv", [header, *rows])
        for path in notes:
            path.unlink()

    def _file(self, index: int) -> str | int:
        has_files = hasattr(self._dataset, "file_name")
        return str(self._dataset.file_name(index)) if has_files else index

    def _cells(self, numbers: list[int], chances: list[float]) -> list[Any]:
        pairs = zip(numbers, chances, strict=True)
        return [cell for n, p in pairs for cell in (name_of(n, self._classes), f"{p:.6f}")]
