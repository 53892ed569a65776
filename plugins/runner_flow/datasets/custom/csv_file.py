"""A CSV of pairs, as spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from runner import UserError, read_text, warn
from runner_flow.datasets.custom.entry import Entry
from runner_flow.datasets.pairs import Pair
from runner_flow.formats.frames import EXTENSIONS

_LARGEST_FILE = 256 * 2**20
_ROWS_OF_TITLE = 100
_FRAME = "(?:frame|image|img|im)s?"
#: In the order of a file without a header. Case, blanks and punctuation do not count.
_HEADINGS = {
    "frame1": f"{_FRAME}(1|a)|(first|prev|previous)(frame|image)?",
    "frame2": f"{_FRAME}(2|b)|(second|next)(frame|image)?",
    "flow": r"(gt|optical|forward)?flows?(gt)?|flo|gt|groundtruth|truth|labels?",
    "mask": r"(valid(ity)?)?masks?|valid",
    "sequence": r"(sequence|seq|scene|clip|video)(id|name)?",
}
_Row = tuple[int, list[str]]


def read_table(path: Path) -> list[Entry]:
    """Paths in it start from its own folder."""
    try:
        return _entries(read_text(path, _LARGEST_FILE), path)
    except UserError as error:
        raise UserError(f"{path}: {error}", parameter="root") from None


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    """Those that hold something, each with the number of its line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip().strip("\ufeff\x1a") for cell in row]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise UserError(f"line {line} cannot be read as CSV; look for an unclosed quote") from None


def _entries(text: str, path: Path) -> list[Entry]:
    delimiter, first_line, columns = _layout(text)
    entries, faults = [], []
    for line, cells in _rows(text, delimiter):
        is_remark = cells[0].startswith(("#", "```")) and not _is_picture(cells[0])
        if line < first_line or is_remark or _columns_of(cells):  # files joined end to end
            continue
        named = {name: cells[at] for name, at in columns.items() if at < len(cells) and cells[at]}
        needed = [name for name in ("frame1", "frame2", "flow") if name in columns]
        if lacking := [name for name in needed if name not in named]:
            raise UserError(f"line {line} has no {lacking[0]}")
        sequence = named.pop("sequence", "")
        files = {name: _find(path.parent, cell) for name, cell in named.items()}
        if absent := [name for name, file in files.items() if file is None]:
            faults.append(f"line {line}: there is no {named[absent[0]]:.200}")
        elif (first := files["frame1"]) and (second := files["frame2"]):
            entries.append(
                Entry(Pair(first, second, files.get("flow")), files.get("mask"), sequence)
            )
    if not entries:
        where = f"; paths start from the CSV's own folder, {path.absolute().parent}"
        raise UserError(faults[0] + where if faults else "it lists no pairs")
    if faults:
        warn(
            f"{path}: {len(faults):,} of its pairs lack a file and are left out, as in {faults[0]}"
        )
    return entries


def _layout(text: str) -> tuple[str, int, dict[str, int]]:
    """The delimiter, the first line that counts, and the place of each column."""
    found = []
    for delimiter in ",;\t| ":
        for line, cells in _leading_rows(text, delimiter):
            if _columns_of(cells) or _starts_with_two_pictures(cells):
                found.append((delimiter == " ", line, delimiter, cells))
                break
    if not found:
        raise UserError("found no row that names the columns frame1, frame2 and flow")
    _, line, delimiter, cells = min(found)
    headings = _headings(cells)
    if not (columns := _columns_of(cells)):
        return delimiter, line, _columns_by_place(text, delimiter, line, cells)
    for name in columns:
        rivals = [cell for cell, heading in zip(cells, headings, strict=True) if heading == name]
        if len(rivals) > 1:
            raise UserError(f"line {line}: both {rivals[0]} and {rivals[1]} may be the {name}")
    unknown = [cell for cell, heading in zip(cells, headings, strict=True) if cell and not heading]
    if unknown:
        warn(f"ignoring {', '.join(unknown):.200}: the columns read are {', '.join(_HEADINGS)}")
    return delimiter, line, columns


def _columns_by_place(text: str, delimiter: str, line: int, cells: list[str]) -> dict[str, int]:
    """For a file without a header, whose first pair is `cells`."""
    rows = list(_leading_rows(text, delimiter))
    for number, above in [row for row in rows if row[0] < line][-1:]:
        is_as_wide = sum(map(bool, above)) >= sum(map(bool, cells))
        if is_as_wide and delimiter != " " and not above[0].startswith("#"):
            raise UserError(
                f"line {number} may be a title or a header; call the columns frame1, frame2, flow "
                "and mask"
            )
    has_flow = any(any(row[2:3]) for number, row in rows if number >= line)
    return {name: place for place, name in enumerate([*_HEADINGS][: 4 if has_flow else 2])}


def _leading_rows(text: str, delimiter: str) -> Iterator[_Row]:
    try:
        yield from islice(_rows(text, delimiter), _ROWS_OF_TITLE)
    except UserError:  # as under the wrong delimiter
        return


def _columns_of(cells: list[str]) -> dict[str, int]:
    """Empty unless the row is a header."""
    if any(map(_is_picture, cells[:2])):
        return {}
    columns = {name: place for place, name in enumerate(_headings(cells)) if name}
    return columns if {"frame1", "frame2"} <= columns.keys() else {}


def _headings(cells: list[str]) -> list[str | None]:
    plain = [re.sub(r"[\W_]|path|file(name)?|optional", "", cell[:100].lower()) for cell in cells]
    if any(re.fullmatch(f"{_FRAME}0", cell) for cell in plain):  # it counts from 0
        plain = [re.sub(f"^{_FRAME}(\\d)$", lambda m: f"frame{int(m[1]) + 1}", c) for c in plain]
    return [
        next((name for name, forms in _HEADINGS.items() if re.fullmatch(forms, cell)), None)
        for cell in plain
    ]


def _starts_with_two_pictures(cells: list[str]) -> bool:
    return len(cells) >= 2 and all(map(_is_picture, cells[:2]))


def _is_picture(cell: str) -> bool:
    return cell.rpartition(".")[2].lower() in EXTENSIONS


def _find(folder: Path, cell: str) -> Path | None:
    """Windows has backslashes, and macOS stores accents apart from their letters."""
    portable = cell.replace("\\", "/")
    composed, apart = unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable)
    for spelling in dict.fromkeys((portable, cell, composed, apart)):
        path = Path.home() / spelling[2:] if spelling.startswith("~/") else folder / spelling
        with suppress(OSError):  # such as a name that is too long
            if path.is_file():
                return path
    return None
