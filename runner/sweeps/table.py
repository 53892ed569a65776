"""A table of settings and scores: for the screen, as CSV and as Markdown."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colorama import Style

from runner.callbacks.screen import format_value
from runner.console import console
from runner.storage.files import write_text
from runner.storage.tables import write_table

_WIDEST_CELL = 40


@dataclass(frozen=True)
class Score:
    """One run's, or the mean and the sample standard deviation of several."""

    mean: float
    deviation: float | None = None

    def __str__(self) -> str:
        spread = [] if self.deviation is None else [format_value("", self.deviation)]
        return " ± ".join([format_value("", self.mean), *spread])


Cell = str | int | Score | None


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def show(self) -> None:
        """On its side, if it is too wide and that helps."""
        cells = [[*self.header], *([_shortened(_text(c)) for c in row] for row in self.rows)]
        lines = _aligned(cells)
        if max(map(len, lines)) >= shutil.get_terminal_size((160, 0)).columns:
            turned = _aligned([*zip(*cells, strict=True)])
            lines = min(lines, turned, key=lambda each: max(map(len, each)))
        for number, line in enumerate(lines):
            console.say(line, Style.BRIGHT * (number == 0))

    def write_csv(self, path: Path) -> None:
        """At full precision, with a column of its own for each deviation."""
        columns: list[list[Any]] = []
        for title, *cells in zip(self.header, *self.rows, strict=True):
            columns.append([title, *map(_for_csv, cells)])
            deviations = [cell.deviation if isinstance(cell, Score) else None for cell in cells]
            if any(deviation is not None for deviation in deviations):
                columns.append([f"{title} sd", *deviations])
        write_table(path, zip(*columns, strict=True))

    def write_markdown(self, path: Path, notes: Sequence[str]) -> None:
        header, *rows = ([_escaped(_text(c)) for c in row] for row in (self.header, *self.rows))
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        lines += [f"\nNote: {_escaped(note)}." for note in notes]
        write_text(path, "\n".join(lines) + "\n")


def _text(cell: Cell) -> str:
    return "-" if cell is None or cell == "" else str(cell)


def _shortened(text: str) -> str:
    """Paths differ at their ends."""
    return text if len(text) <= _WIDEST_CELL else f"...{text[3 - _WIDEST_CELL :]}"


def _aligned(cells: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _for_csv(cell: Cell) -> Any:
    if isinstance(cell, str) and re.fullmatch(r"-\d{1,18}(\.\d+)?(e[-+]\d+)?", cell):
        return int(cell) if cell[1:].isdecimal() else float(cell)  # which is no formula
    return cell.mean if isinstance(cell, Score) else cell


def _escaped(text: str) -> str:
    """An underscore inside a word means nothing to Markdown, and flags are full of them."""
    marks = r"[\\`*[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(marks, r"\\\g<0>", " ".join(text.split()))
