"""Messages to the user: on the screen, above any progress bar, and in the run's log file."""

import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from colorama import Fore, Style, just_fix_windows_console

from runner.errors import UserError

_SLOW_SECONDS = 10


class Console:
    """Prints lines, warnings and errors, and copies them to a log file."""

    def __init__(self) -> None:
        #: Called with the text of each new warning.
        self.on_warning: Callable[[str], None] | None = None
        #: Called before each write to the log file. It raises a UserError to forbid the write.
        self.check_log_path: Callable[[Path], None] = lambda path: None
        self._depth = 0
        self._muted: list[TextIO] = []
        #: Inside `collect_warnings`, the list that gets the warnings.
        self.collected: list[str] | None = None
        self.reset()

    def reset(self) -> None:
        self.rank = 0  # under torchrun, the other ranks print only errors
        #: Under --quiet, notices go only to the log file.
        self.is_quiet = False
        self.is_verbose = False
        self._has_stdout_failed = False
        self._warned: set[str] = set()
        self._log_path: Path | None = None
        self._unlogged: list[str] = []  # set-up prints before the run may touch its folder

    def print(
        self, text: str, colour: str = "", stream: TextIO | None = None, is_result: bool = False
    ) -> None:
        if self.rank or (stream or sys.stdout) in self._muted:
            return
        line = "  " * self._depth + _one_line(text)
        if stream is sys.stderr or is_result or not self.is_quiet:
            self._show(line, colour, stream or sys.stdout)
        self._log(line)

    def _show(self, line: str, colour: str, stream: TextIO) -> None:
        from tqdm import tqdm

        shown = _encodable(line, stream)
        wants_colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        if colour and wants_colour and stream.isatty():
            just_fix_windows_console()
            shown = f"{colour}{shown}{Style.RESET_ALL}"
        try:
            tqdm.write(shown, file=stream)
            stream.flush()
        except OSError as error:
            self.discard_stream(stream, error)

    def _log(self, line: str) -> None:
        self._unlogged.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n")
        self._write_log()

    def discard_stream(self, stream: TextIO, error: OSError) -> None:
        """Discard a failed stream's output: a full disk or `| head` must not end a run."""
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            self._has_stdout_failed = True
            self.warn(f"cannot write to stdout ({error.strerror}), so nothing more is shown there")

    @property
    def has_lost_output(self) -> bool:
        """Whether stdout has failed, and no log file holds what was meant for it."""
        return self._has_stdout_failed and self._log_path is None

    def warn(self, text: str) -> None:
        if self.collected is not None:
            if text not in self.collected:
                self.collected.append(text)
        elif text not in self._warned and sys.stderr not in self._muted:
            self._warned.add(text)
            if self.on_warning:
                self.on_warning(text)
            self.print(f"warning: {text}", Fore.YELLOW + Style.BRIGHT, sys.stderr)

    def error(self, text: str) -> None:
        speaker = f"runner (rank {self.rank})" if self.rank else "runner"
        line = _one_line(f"{speaker}: {text}")
        self._show(line, Fore.RED + Style.BRIGHT, sys.stderr)
        self._log(line)

    @contextmanager
    def section(self, title: str, timed: bool = True, is_result: bool = False) -> Iterator[None]:
        """Print a heading, and indent the block's lines under it. If it is slow, add its time."""
        self.print(title, Style.BRIGHT, is_result=is_result)
        start = time.perf_counter()
        self._depth += 1
        try:
            yield
            seconds = time.perf_counter() - start
            if timed and (self.is_verbose or seconds >= _SLOW_SECONDS):
                self.print(f"done in {seconds:.1f} s", Style.DIM)
        finally:
            self._depth -= 1

    @contextmanager
    def muted(self, keep_warnings: bool = False) -> Iterator[None]:
        """Print nothing in the block, except errors and optionally warnings."""
        before = self._muted
        self._muted = [*before, sys.stdout] if keep_warnings else [*before, sys.stdout, sys.stderr]
        try:
            yield
        finally:
            self._muted = before

    def log_to(self, path: Path) -> None:
        """Append everything printed so far, and from now on, to `path`."""
        self.check_log_path(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror or error}") from error
        self._log_path = path
        self._write_log()

    def stop_logging(self) -> None:
        self._log_path = None

    def _write_log(self) -> None:
        if (path := self._log_path) is None:
            return
        # On a full disk the lines wait, and the next write that matters reports the cause.
        with suppress(UserError, OSError):
            self.check_log_path(path)
            with path.open("a", encoding="utf-8") as log:
                log.writelines(self._unlogged)
            self._unlogged.clear()


def open_closed_streams() -> None:
    """Point stdout or stderr to the null device if it was closed at start, as by `runner >&-`."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115 (for the whole process)


def show_text(text: str) -> None:
    """Print a command's own output, such as its help, as it is and without logging it."""
    try:
        print(_encodable(text, sys.stdout), end="", flush=True)
    except OSError as error:
        console.discard_stream(sys.stdout, error)


def _encodable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def section_width() -> int | None:
    """Return the maximum width of an indented line, or None in a pipe, which has no limit."""
    return max(shutil.get_terminal_size().columns - 3, 60) if sys.stdout.isatty() else None


def _one_line(text: str) -> str:
    """Escape line breaks and control codes, which a file name or a checkpoint may contain."""
    unprintable = r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]"
    return re.sub(unprintable, lambda match: repr(match[0])[1:-1], text)


console = Console()


def notice(text: str) -> None:
    """Print one line, on the screen and in the run's log."""
    console.print(text)


def show_result(text: str) -> None:
    """Print one line of a command's result, which `--quiet` does not hide."""
    console.print(text, is_result=True)


def warn(text: str) -> None:
    """Print a one-line warning. The same text is shown only once in a run."""
    console.warn(text)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Show no notices, progress bars or warnings in the block, and yield a list of the warnings."""
    warnings: list[str] = []
    before, console.collected = console.collected, warnings
    try:
        with console.muted():
            yield warnings
    finally:
        console.collected = before
