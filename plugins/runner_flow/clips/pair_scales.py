"""A log of each pair's colour scale, for models that predict their own error."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from runner import writing_to


class PairScales:
    """Keeps each pair's colour scale while a job runs; at its end they move into index.json.

    A scale depends on the model's confidence, which is usually not saved. Without this log, a
    resumed job could not choose the same scale as an unbroken one.
    """

    def __init__(self, root: Path, rank: int = 0) -> None:
        # Each process has its own file, since appends from several machines may overwrite others.
        self._root, self._path = root, root / f".scales-{rank}.jsonl"

    def add(self, scales: Mapping[str, float]) -> None:
        """Append scales in pixels, by the names of their pairs."""
        if scales:
            with writing_to(self._path), self._path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps(scales))  # A crash may have cut the last line short.

    def read(self) -> dict[str, float]:
        """Return all scales. A pair whose line is damaged is left out."""
        scales: dict[str, float] = {}
        for path in self._files():
            for line in path.read_bytes().splitlines():
                with suppress(ValueError):
                    scales |= json.loads(line)
        return scales

    def clear(self) -> None:
        for path in self._files():
            path.unlink()

    def _files(self) -> list[Path]:
        return sorted(self._root.glob(".scales*.jsonl"))
