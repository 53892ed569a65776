import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from runner.files import write_whole

_FORMULA_STARTS = ("=", "+", "-", "@")


def write_table(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """A CSV in UTF-8. Text that a spreadsheet would run as a formula gets an apostrophe."""
    table = io.StringIO()
    csv.writer(table).writerows([_as_text(cell) for cell in row] for row in rows)
    with write_whole(path) as file:
        file.write(table.getvalue().encode("utf-8", "surrogateescape"))


def _as_text(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell
