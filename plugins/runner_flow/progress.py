"""Progress reports for `runner flow` and `runner convert`."""

import sys
import time
from typing import Self

from tqdm import tqdm

from runner import notice

_SECONDS_BETWEEN_PLAIN_LINES = 30


class ProgressBar:
    """Shows a progress bar on a terminal, and a plain line every 30 seconds in a pipe or log."""

    def __init__(self, title: str, total: int, remaining: int | None = None) -> None:
        self._title, self._total = title, total
        self._done = 0 if remaining is None else total - remaining
        self._last_line = time.monotonic()
        is_piped = not sys.stderr.isatty()
        self._bar = tqdm(desc=title, total=total, initial=self._done, leave=False, disable=is_piped)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()

    def advance(self) -> None:
        self._done += 1
        self._bar.update()
        if self._bar.disable and time.monotonic() > self._last_line + _SECONDS_BETWEEN_PLAIN_LINES:
            self._last_line = time.monotonic()
            notice(f"{self._title}: {self._done:,} of {self._total:,}")
