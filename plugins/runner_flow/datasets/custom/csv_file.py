"""Read a CSV file that lists frame pairs, with any common delimiter, header or title rows."""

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

_MAX_BYTES = 256 * 2**20
_MAX_TITLE_ROWS = 100
_FRAME = "(?:frame|image|img|im)s?"
#: The accepted headings of each column, ignoring case, blanks and punctuation. A file without a
#: header has its columns in this order.
_HEADINGS = {
    "frame1": f"{_FRAME}(1|a)|(first|prev|previous)(frame|image)?",
    "frame2": f"{_FRAME}(2|b)|(second|next)(frame|image)?",
    "flow": r"(gt|optical|forward)?flows?(gt)?|flo|gt|groundtruth|truth|labels?",
    "mask": r"(valid(ity)?)?masks?|valid",
    "sequence": r"(sequence|seq|scene|clip|video)(id|name)?",
}
_Row = tuple[int, list[str]]


def read_csv(path: Path) -> list[Entry]:
    """Read the frame pairs that a CSV file lists. Its paths are relative to the CSV's folder."""
    try:
        return _parse(read_text(path, _MAX_BYTES), path)
    except UserError as error:
        raise UserError(f"{path}: {error}", parameter="root") from None


def csv_rows(text: str, delimiter: str) -> Iterator[_Row]:
    """Yield the line number and the cells of each row that is not empty."""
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


def _parse(text: str, path: Path) -> list[Entry]:
    delimiter, first_line, columns = _detect_layout(text)
    entries, errors = [], []
    for line, cells in csv_rows(text, delimiter):
        is_comment = cells[0].startswith(("#", "```")) and not _is_image(cells[0])
        if line < first_line or is_comment or _header_columns(cells):  # Headers may repeat.
            continue
        named = {name: cells[at] for name, at in columns.items() if at < len(cells) and cells[at]}
        needed = [name for name in ("frame1", "frame2", "flow") if name in columns]
        if empty := [name for name in needed if name not in named]:
            raise UserError(f"line {line} has no {empty[0]}")
        sequence = named.pop("sequence", "")
        files = {name: _find_file(path.parent, cell) for name, cell in named.items()}
        if absent := [name for name, file in files.items() if file is None]:
            errors.append(f"line {line}: there is no {named[absent[0]]:.200}")
        elif (first := files["frame1"]) and (second := files["frame2"]):
            entries.append(
                Entry(Pair(first, second, files.get("flow")), files.get("mask"), sequence)
            )
    if not entries:
        where = f"; paths are relative to the CSV's folder, {path.absolute().parent}"
        raise UserError(errors[0] + where if errors else "it lists no pairs")
    if errors:
        warn(
            f"{path}: {len(errors):,} of its pairs lack a file and are left out, as in {errors[0]}"
        )
    return entries


def _detect_layout(text: str) -> tuple[str, int, dict[str, int]]:
    """Detect the delimiter, the line where the table starts, and the index of each column."""
    found = []
    for delimiter in ",;\t| ":
        for line, cells in leading_rows(text, delimiter):
            if _header_columns(cells) or _starts_with_two_images(cells):
                found.append((delimiter == " ", line, delimiter, cells))
                break
    if not found:
        raise UserError("found no row that names the columns frame1, frame2 and flow")
    _, line, delimiter, cells = min(found)
    headings = _headings(cells)
    if not (columns := _header_columns(cells)):
        return delimiter, line, _columns_by_position(text, delimiter, line, cells)
    for name in columns:
        candidates = [
            cell for cell, heading in zip(cells, headings, strict=True) if heading == name
        ]
        if len(candidates) > 1:
            raise UserError(
                f"line {line}: both {candidates[0]} and {candidates[1]} may be the {name}"
            )
    unknown = [cell for cell, heading in zip(cells, headings, strict=True) if cell and not heading]
    if unknown:
        warn(f"ignoring {', '.join(unknown):.200}: the columns read are {', '.join(_HEADINGS)}")
    return delimiter, line, columns


def _columns_by_position(text: str, delimiter: str, line: int, cells: list[str]) -> dict[str, int]:
    """Map column names to indices for a CSV without a header. `cells` is its first data row."""
    rows = list(leading_rows(text, delimiter))
    if earlier := [row for row in rows if row[0] < line]:
        number, above = earlier[-1]
        is_as_wide = sum(map(bool, above)) >= sum(map(bool, cells))
        if is_as_wide and delimiter != " " and not above[0].startswith("#"):
            raise UserError(
                f"line {number} may be a title or a header; call the columns frame1, frame2, flow "
                "and mask"
            )
    has_flow = any(any(row[2:3]) for number, row in rows if number >= line)
    return {name: index for index, name in enumerate([*_HEADINGS][: 4 if has_flow else 2])}


def leading_rows(text: str, delimiter: str) -> Iterator[_Row]:
    """Yield the first rows, among which a header may be."""
    try:
        yield from islice(csv_rows(text, delimiter), _MAX_TITLE_ROWS)
    except UserError:  # the delimiter may be the wrong one
        return


def _header_columns(cells: list[str]) -> dict[str, int]:
    """Map column names to indices if the row `cells` is a header, or else return an empty dict."""
    if any(map(_is_image, cells[:2])):
        return {}
    columns = {name: index for index, name in enumerate(_headings(cells)) if name}
    return columns if {"frame1", "frame2"} <= columns.keys() else {}


def _headings(cells: list[str]) -> list[str | None]:
    """Return the standard column name, such as "frame1", of each header cell; None if unknown."""
    plain = [re.sub(r"[\W_]|path|file(name)?|optional", "", cell[:100].lower()) for cell in cells]
    if any(re.fullmatch(f"{_FRAME}0", cell) for cell in plain):  # The numbering starts at 0.
        plain = [re.sub(f"^{_FRAME}(\\d)$", lambda m: f"frame{int(m[1]) + 1}", c) for c in plain]
    return [
        next((name for name, forms in _HEADINGS.items() if re.fullmatch(forms, cell)), None)
        for cell in plain
    ]


def _starts_with_two_images(cells: list[str]) -> bool:
    return len(cells) >= 2 and all(map(_is_image, cells[:2]))


def _is_image(cell: str) -> bool:
    return cell.rpartition(".")[2].lower() in EXTENSIONS


def _find_file(folder: Path, cell: str) -> Path | None:
    """Find the file that a CSV cell names, even if another operating system wrote the CSV.

    Windows writes backslashes, and macOS stores accents apart from their letters.
    """
    portable = cell.replace("\\", "/")
    composed, decomposed = (
        unicodedata.normalize("NFC", portable),
        unicodedata.normalize("NFD", portable),
    )
    for spelling in dict.fromkeys((portable, cell, composed, decomposed)):
        path = Path.home() / spelling[2:] if spelling.startswith("~/") else folder / spelling
        with suppress(OSError):  # such as a name that is too long
            if path.is_file():
                return path
    return None
