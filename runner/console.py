"""What a run says: on the screen, above any progress bar, and in its log file."""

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
from runner.storage.files import writing_to


class Console:
    def __init__(self) -> None:
        #: Under torchrun only the first process speaks, but for errors.
        self.rank = 0
        #: Gets each new warning's text.
        self.on_warning: Callable[[str], None] | None = None
        self._has_stdout_failed = False
        self._depth = 0
        self._muted: list[TextIO] = []
        self._warned: set[str] = set()
        self._log_path: Path | None = None
        # Set-up speaks before the run may touch its folder.
        self._unlogged: list[str] = []

    def say(self, text: str, colour: str = "", stream: TextIO | None = None) -> None:
        if self.rank == 0 and (stream or sys.stdout) not in self._muted:
            self._show(text, colour, stream)

    def _show(self, text: str, colour: str, stream: TextIO | None) -> None:
        from tqdm import tqdm

        stream = stream or sys.stdout
        line = "  " * self._depth + _one_line(text)
        shown = _encodable(line, stream)
        if colour and shows_colour(stream):
            just_fix_windows_console()
            shown = f"{colour}{shown}{Style.RESET_ALL}"
        try:
            tqdm.write(shown, file=stream)
            stream.flush()
        except OSError as error:
            self.give_up_on(stream, error)
        self._unlogged.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n")
        self._write_log()

    def give_up_on(self, stream: TextIO, error: OSError) -> None:
        """Discard what is written to it from now on: a full disk or `| head` must not end a run."""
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
        if text not in self._warned and sys.stderr not in self._muted:
            self._warned.add(text)
            if self.on_warning:
                self.on_warning(text)
            self.say(f"warning: {text}", Fore.YELLOW + Style.BRIGHT, sys.stderr)

    def error(self, text: str) -> None:
        speaker = f"runner (rank {self.rank})" if self.rank else "runner"
        self._show(f"{speaker}: {text}", Fore.RED + Style.BRIGHT, sys.stderr)

    @contextmanager
    def section(self, title: str, timed: bool = True) -> Iterator[None]:
        """A heading with indented lines under it, the last of which is the time it took."""
        self.say(title, Style.BRIGHT)
        start = time.perf_counter()
        self._depth += 1
        try:
            yield
            if timed:
                self.say(f"done in {time.perf_counter() - start:.1f} s", Style.DIM)
        finally:
            self._depth -= 1

    @contextmanager
    def muted(self, but_warnings: bool = False) -> Iterator[None]:
        before = self._muted
        self._muted = [*before, sys.stdout, *[sys.stderr] * (not but_warnings)]
        try:
            yield
        finally:
            self._muted = before

    def log_to(self, path: Path) -> None:
        """Append everything said so far, and from now on, to `path`."""
        with writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        self._log_path = path
        self._write_log()

    def stop_logging(self) -> None:
        self._log_path = None

    def reset(self) -> None:
        self.rank = 0
        self._has_stdout_failed = False
        self._warned.clear()
        self._unlogged.clear()
        self._log_path = None

    def _write_log(self) -> None:
        if (path := self._log_path) is None:
            return
        # On a full disk the lines wait, and the next write that matters reports the cause.
        with suppress(UserError), writing_to(path):
            with path.open("a", encoding="utf-8") as log:
                log.writelines(self._unlogged)
            self._unlogged.clear()


def open_closed_streams() -> None:
    """Python has None for a stream that was closed when it started, as by `runner >&-`."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115 (for the whole process)


def show_text(text: str) -> None:
    """Print a command's own output, such as its help, as it is and without logging it."""
    try:
        print(_encodable(text, sys.stdout), end="", flush=True)
    except OSError as error:
        console.give_up_on(sys.stdout, error)


def _encodable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def shows_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def room_in_section() -> int | None:
    """How wide an indented line may be. None in a pipe, where any length will do."""
    return max(shutil.get_terminal_size().columns - 3, 60) if sys.stdout.isatty() else None


def _one_line(text: str) -> str:
    """Spell out line breaks and escape codes, which a file name or a checkpoint may hold."""
    return re.sub(
        r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda c: repr(c[0])[1:-1], text
    )


console = Console()


def notice(text: str) -> None:
    """Say one line, on the screen and in the run's log."""
    console.say(text)


def warn(text: str) -> None:
    """Warn in one line, once per run however often it is called."""
    console.warn(text)
