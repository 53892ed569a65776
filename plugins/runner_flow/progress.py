"""How a long job shows that it is getting on."""

import sys
import time
from typing import Self

from tqdm import tqdm

from runner import notice

_SECONDS_BETWEEN_PLAIN_LINES = 30


class Progress:
    """On a terminal a bar; in a pipe or a job's log, a plain line now and then."""

    def __init__(self, title: str, total: int, left: int | None = None) -> None:
        self._title, self._total = title, total
        self._done, self._last_line = 0 if left is None else total - left, time.monotonic()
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


def how_many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
