"""Reads text files with one entry on each line: labels, image lists and class names."""

import re
from pathlib import Path

from runner import UserError, read_text

_MAX_FILE_SIZE = 2**28


def read_lines(path: Path, limit: int = _MAX_FILE_SIZE) -> list[tuple[int, str]]:
    """Return a file's non-blank lines, stripped, with their line numbers."""
    try:
        lines = re.split(r"\r\n?|\n", read_text(path, limit).replace("\ufeff", "").rstrip("\x1a"))
    except UserError as error:
        raise UserError(f"{path}: {error}", parameter="root") from None
    return [(number, line.strip()) for number, line in enumerate(lines, start=1) if line.strip()]


def read_names(path: Path) -> list[str]:
    """Read class names, one on each line."""
    return [line for _, line in read_lines(path, 2**24)]
