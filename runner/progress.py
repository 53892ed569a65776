"""Progress bars for a terminal or a notebook, and plain lines for a pipe."""

import sys
import time
import warnings
from typing import Self

from runner.console import console, notice

_SECONDS_BETWEEN_PLAIN_LINES = 30
_BAR_FORMAT = "{desc} {n_fmt}/{total_fmt} |{bar}| {elapsed}<{remaining}, {rate_fmt}{postfix}"


class ProgressBar:
    """Shows a bar on a terminal or in a notebook, and a plain line every 30 seconds in a pipe.

    Args:
        title: The text before the bar.
        total: The number of items, or 0 if it is unknown.
        done: How many of them were done earlier.
        unit: What an item is called.
    """

    def __init__(self, title: str, total: int, done: int = 0, unit: str = "frame") -> None:
        with warnings.catch_warnings(action="ignore"):  # Without ipywidgets it draws text bars.
            from tqdm.auto import tqdm

        self._title, self._total, self._done, self._unit = title, total, done, unit
        self._status, self._last_line = "", time.monotonic()
        is_watched = sys.stderr.isatty() or _is_in_notebook()
        is_hidden = console.is_quiet or console.rank > 0 or console.collected is not None
        self._bar = tqdm(
            desc=title,
            total=total or None,
            initial=done,
            unit=unit,
            bar_format=_BAR_FORMAT,
            dynamic_ncols=True,
            leave=False,
            disable=is_hidden or not is_watched,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def advance(self, count: int = 1) -> None:
        """Count finished items."""
        self._done += count
        self._bar.update(count)
        if self._bar.disable and time.monotonic() > self._last_line + _SECONDS_BETWEEN_PLAIN_LINES:
            self._last_line = time.monotonic()
            status = f": {self._status}" if self._status else ""
            notice(f"{self._title}, {self._unit} {self._done}/{self._total or '?'}{status}")

    def set_status(self, text: str) -> None:
        """Show a text after the bar, such as the latest loss."""
        self._status = text
        self._bar.set_postfix_str(text, refresh=False)

    def close(self) -> None:
        """Remove the bar."""
        self._bar.close()


def _is_in_notebook() -> bool:
    # Another thread may be halfway through importing it.
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    return hasattr(get_shell(), "kernel")
