"""Writing CSV tables, and collecting their rows from several processes."""

import codecs
import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runner.errors import UserError
from runner.storage.files import atomic_write, writing_to


def write_table(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """Write a UTF-8 CSV file. Text that looks like a spreadsheet formula gets a leading `'`."""
    with atomic_write(path) as file:
        table = csv.writer(codecs.getwriter("utf-8")(file, "surrogateescape"))
        table.writerows([_escape_formula(cell) for cell in row] for row in rows)


def _escape_formula(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


class RowCollector:
    """Collects a row for each sample from all processes, through hidden files in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: Path | None = None

    def add(self, indices: Sequence[int], rows: Sequence[Any]) -> None:
        """Save one JSON-serializable row for each sample index in `indices`."""
        mode = "a" if self._file else "w"
        self._file = self._file or self._folder / f".from-{indices[0]}.jsonl"
        with writing_to(self._file):
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._file.open(mode) as file:
                file.writelines(f"{json.dumps(pair)}\n" for pair in zip(indices, rows, strict=True))

    @contextmanager
    def joined(self, indices: Sequence[int]) -> Iterator[list[Any]]:
        """Yield the rows for `indices`, on the main process. Delete the files on success."""
        files = sorted(self._folder.glob(".from-*.jsonl"), key=lambda path: path.stat().st_mtime)
        lines = (line for path in files for line in path.read_text().splitlines(keepends=True))
        found = dict(json.loads(line) for line in lines if line.endswith("\n"))
        if len(found.keys() & indices) < len(indices):
            raise UserError(f"{self._folder} lacks some processes' rows; they must all share it")
        yield [found[index] for index in indices]
        for path in files:
            path.unlink()
