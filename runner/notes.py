"""For a writer that makes one file out of what all processes have predicted."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runner.errors import UserError
from runner.files import writing_to


class Notes:
    """Each process notes its rows in a hidden file in `folder`, and the first one joins them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: Path | None = None

    def add(self, indices: Sequence[int], rows: Sequence[Any]) -> None:
        """A row of plain values for each sample."""
        mode = "a" if self._file else "w"
        self._file = self._file or self._folder / f".from-{indices[0]}.jsonl"
        with writing_to(self._file):
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._file.open(mode) as file:
                file.writelines(f"{json.dumps(pair)}\n" for pair in zip(indices, rows, strict=True))

    @contextmanager
    def joined(self, indices: Sequence[int]) -> Iterator[list[Any]]:
        """These samples' rows. The notes are deleted once the block has succeeded."""
        files = sorted(self._folder.glob(".from-*.jsonl"), key=lambda path: path.stat().st_mtime)
        lines = (line for path in files for line in path.read_text().splitlines(keepends=True))
        found = dict(json.loads(line) for line in lines if line.endswith("\n"))
        if len(found.keys() & indices) < len(indices):
            raise UserError(f"{self._folder} lacks some processes' rows; they must all share it")
        yield [found[index] for index in indices]
        for path in files:
            path.unlink()
