"""Errors that the user can fix, and helpers for messages. Other exceptions keep their traceback."""

import difflib
import importlib
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType


class UserError(Exception):
    """An error in the user's input. The command prints it as one line and exits with status 2.

    Args:
        message: What is wrong and, if that is known, how to fix it.
        parameter: The constructor parameter that is wrong. The line then starts with its flag.
    """

    #: The command's exit status.
    exit_status = 2
    #: The slot of the component that raised it, such as "training_dataset". The engine sets it.
    slot: str | None = None
    #: The flags or files that the line starts with, outermost first.
    context: tuple[str, ...] = ()

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter

    def __str__(self) -> str:
        return ": ".join([*self.context, super().__str__()])


class MissingData(UserError):
    """A dataset's folder does not exist. If the user did not name it, the run falls back."""


class MissingFlag(UserError):
    """A constructor parameter has no default, and no flag gave it a value."""


class UnknownComponent(UserError):
    """No component has this name. A plugin that was not imported may define it."""


class UnknownFlag(UserError):
    """The `flag` is not among those that are `known` to this run."""

    flag = ""
    known: tuple[str, ...] = ()


class NeedsImports(UserError):
    """A stored run imported code that this command does not name."""


class RunStopped(UserError):
    """The run ended early for a reason that one line explains, such as a loss of NaN."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class Interrupted(RunStopped):
    """A signal stopped the run. The exit status is 128 plus its number."""


class FolderLost(RunStopped):
    """A folder that this process had locked was moved or deleted."""


class OutOfMemory(UserError):
    """The CPU's or the GPU's memory ran out."""


@contextmanager
def error_context(text: object) -> Iterator[None]:
    """Start the line of any `UserError` from the block with `text`, such as a flag or a file."""
    try:
        yield
    except UserError as error:
        error.context = (str(text), *error.context)
        raise


@contextmanager
def reporting_out_of_memory(advice: str) -> Iterator[None]:
    """Turn a failed allocation into `OutOfMemory`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
            raise OutOfMemory(f"the CPU's memory ran out; {advice}") from None
        raise OutOfMemory(f"the GPU ran out of memory; {advice}, or try --fp16") from None


def is_out_of_memory(error: Exception) -> bool:
    """Recognize a failed allocation. torch has a class only for CUDA's."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return "DefaultCPUAllocator" in str(error) or "MPS backend out of memory" in str(error)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or raise a `UserError` that says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise UserError(
            f"this needs {package}; run `pip install {package}`, or install the extra `{extra}`"
        ) from None


def nearest(word: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that `word` is most likely a typo of, or None if none is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(word.lower()[:200], by_lower_case, n=1)
    if not matches:  # too short to be similar, yet an abbreviation: `lr` for `optimizer_lr`
        matches = [name for name in by_lower_case if name.endswith(f"_{word.lower()}")]
    return by_lower_case[matches[0]] if matches else None


def describe_exception(error: BaseException) -> str:
    """Format an exception as one line, with the last file and line of the user's code in it."""
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    text = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno))
        text = error.msg
    if text.startswith("source code") and "null bytes" in text:
        return "Python cannot read a file of it; save that as UTF-8, not UTF-16"
    summary = type(error).__name__
    if text:
        summary += f": {' '.join(text.split())[:400]}"
    ours = (str(Path(__file__).parent) + os.sep, "<")
    outside = [frame for frame in frames if not frame[0].startswith(ours)]
    if not outside:
        return summary
    is_library = re.compile(rf"^{re.escape(sysconfig.get_path('stdlib'))}|(site|dist)-packages")
    users = [frame for frame in outside if not is_library.search(frame[0])]
    file, line = (users or outside)[-1]
    return f"{summary} ({Path(file).name}, line {line})"


def format_names(names: Sequence[str]) -> str:
    """Join names with commas for a message. Of more than ten, only the first five are shown."""
    if len(names) <= 10:
        return ", ".join(names)
    return f"{', '.join(names[:5])} and {len(names) - 5:,} more"


def pluralize(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 sample" and "2,000 samples"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
