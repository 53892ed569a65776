"""Text files with an entry on each line."""

import re
from pathlib import Path

from runner import UserError, read_text

_MAX_FILE_SIZE = 2**28


def read_lines(path: Path, limit: int = _MAX_FILE_SIZE) -> list[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    try:
        lines = re.split(r"\r\n?|\n", read_text(path, limit).replace("\ufeff", "").rstrip("\x1a"))
    except UserError as error:
        raise UserError(f"{path}: {error}", parameter="root") from None
    return [(number, line.strip()) for number, line in enumerate(lines, start=1) if line.strip()]


def read_names(path: Path) -> list[str]:
    return [line for _, line in read_lines(path, 2**24)]
