"""The points to track: from a CSV file, or on a grid."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner import UserError, read_text, warn
from runner_flow.datasets.custom.csv_file import csv_rows, leading_rows

_MAX_BYTES = 64 * 2**20
#: The accepted headings of each column, in lower case and without a unit such as "(px)".
_HEADINGS = {
    "x": "x",
    "y": "y",
    "name": "name|id|label|point|track",
    "frame": "frame|slice|t",
}


class Points(NamedTuple):
    """Named points, with their N×2 positions (x, y) in pixels."""

    names: list[str]
    positions: np.ndarray


def grid_points(size: tuple[int, int], step: int) -> Points:
    """Return points that are `step` pixels apart, row by row."""
    rows, columns = (np.arange(min(step, side) // 2, side, step) for side in size)
    positions = np.stack(np.meshgrid(columns, rows), -1).reshape(-1, 2).astype(np.float32)
    return Points([*map(str, range(len(positions)))], positions)


def read_points(path: Path, size: tuple[int, int], reference: int = 0) -> Points:
    """Read the columns x, y and optionally name. Without a header, there must be only x and y."""
    try:
        return _parse(read_text(path, _MAX_BYTES), size, reference)
    except UserError as error:
        raise UserError(f"--points {path}: {error}") from None


def _parse(text: str, size: tuple[int, int], reference: int) -> Points:
    delimiter, first_line, columns, width = _detect_layout(text)
    names: list[str] = []
    positions, frames = [], set()
    for line, cells in csv_rows(text, delimiter):
        if line < first_line or _header_columns(cells) or _is_comment(cells, columns):
            continue
        named = {name: cells[at] if at < len(cells) else "" for name, at in columns.items()}
        x, y = _number(named["x"]), _number(named["y"])
        if math.isnan(x + y) or any(cells[width:]):
            raise UserError(f"line {line} must have one number for x and one for y")
        if not (-0.5 <= x <= size[1] - 0.5 and -0.5 <= y <= size[0] - 0.5):
            raise UserError(
                f"line {line}: x {x:g}, y {y:g} is outside the frame, which is {size[1]} pixels "
                f"wide and {size[0]} high"
            )
        names.append(named.get("name") or str(len(names)))
        positions.append((x, y))
        frames.add(named.get("frame"))
    if not positions:
        raise UserError("it lists no points")
    if len(frames) > 1:
        raise UserError("its points are in several frames; they must all be in the --reference")
    if (frame := frames.pop()) and _number(frame) != reference:
        warn(
            f"the points name frame {frame:.20}, but are taken to be in frame {reference}, counted "
            "from 0; --reference chooses another"
        )
    if len(set(names)) < len(names):
        names = [f"{number} {name}" for number, name in enumerate(names)]
    return Points(names, np.array(positions, np.float32))


def _detect_layout(text: str) -> tuple[str, int, dict[str, int], int]:
    """Return the delimiter, the header's line or 0, each column's index, and the table's width."""
    leading = {delimiter: list(leading_rows(text, delimiter)) for delimiter in ";\t,| "}
    for delimiter, rows in leading.items():
        for line, cells in rows:
            if columns := _header_columns(cells):
                return delimiter, line, columns, len(cells)
    for delimiter, rows in leading.items():
        first = next((cells for _, cells in rows if not cells[0].startswith("#")), [])
        if len(first) >= 2 and not any(first[2:]) and math.isfinite(sum(map(_number, first[:2]))):
            return delimiter, 0, {"x": 0, "y": 1}, 2
    raise UserError("found no row that names the columns x and y")


def _header_columns(cells: list[str]) -> dict[str, int]:
    """Map column names to indices if the row `cells` is a header, or else return an empty dict."""
    plain = [re.sub(r"[\W_]|px|pixels?", "", cell[:100].lower()) for cell in cells]
    if not {"x", "y"} <= {*plain}:
        return {}
    if plain.count("x") + plain.count("y") > 2:
        raise UserError("it has several columns named x or y; give each point a row")
    found = {
        name: [at for at, cell in enumerate(plain) if re.fullmatch(pattern, cell)]
        for name, pattern in _HEADINGS.items()
    }
    return {name: places[0] for name, places in found.items() if places}


def _is_comment(cells: list[str], columns: dict[str, int]) -> bool:
    """Tell whether a row is a comment, and not a point with a name such as #1."""
    has_x = len(cells) > columns["x"] and math.isfinite(_number(cells[columns["x"]]))
    return cells[0].startswith(("#", "```")) and not has_x


def _number(cell: str) -> float:
    """Parse a number with a decimal point or a decimal comma. Other text gives NaN."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan
