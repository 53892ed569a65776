"""Errors that are the user's to mend. Any other exception is a bug and keeps its traceback."""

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
    """Bad input. The command prints the message as one line and exits with status 2.

    Args:
        message: What is wrong and, where it is known, how to mend it.
        parameter: The constructor parameter at fault. The line then starts with its flag.
    """

    exit_status = 2
    #: The slot at fault, where that is not the one that the engine was reading.
    slot: str | None = None

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class MissingData(UserError):
    """A dataset's folder does not exist. A slot that the user left alone then falls back."""


class UnknownComponent(UserError):
    """A name that nothing has registered. A plugin that was not imported may define it."""


class UnknownFlag(UserError):
    """A flag that is none of those that are `known` to a run."""

    flag = ""
    known: tuple[str, ...] = ()


class NeedsImports(UserError):
    """A stored run imported code that this command does not name."""


class RunStopped(UserError):
    """The run ended early for a reason that one line explains: a signal, a non-finite loss."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class Interrupted(RunStopped):
    """A signal stopped the run. The exit status is 128 plus its number."""


class FolderLost(RunStopped):
    """A folder that this process had locked is no longer at its path."""


class OutOfMemory(UserError):
    """The CPU's or the GPU's memory ran out."""


@contextmanager
def reporting_out_of_memory(advice: str) -> Iterator[None]:
    """Turn a failed allocation into one line. torch has no class for the CPU's or Apple's GPU's."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
            raise OutOfMemory(f"the CPU's memory ran out; {advice}") from None
        if type(error).__name__ == "OutOfMemoryError" or "MPS backend out of memory" in str(error):
            raise OutOfMemory(f"the GPU ran out of memory; {advice}, or try --fp16") from None
        raise


def import_extra(module: str, extra: str) -> ModuleType:
    """A library that is not always installed."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise UserError(
            f"this needs {package}; run `pip install {package}`, or install the extra `{extra}`"
        ) from None


def nearest(word: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `word` is most likely a mistyping of, if any is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(word.lower()[:200], by_lower_case, n=1)
    if not matches:  # too short to be similar, yet an abbreviation: `lr` for `optimizer_lr`
        matches = [name for name in by_lower_case if name.endswith(f"_{word.lower()}")]
    return by_lower_case[matches[0]] if matches else None


def describe_fault(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's code that it went through."""
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    text = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno))
        text = error.msg
    if text.startswith("source code") and "null bytes" in text:
        return "Python cannot read a file of it; save that as UTF-8, not UTF-16"
    ours = (str(Path(__file__).parent) + os.sep, "<")
    others = [frame for frame in frames if not frame[0].startswith(ours)]
    is_library = re.compile(rf"^{re.escape(sysconfig.get_path('stdlib'))}|(site|dist)-packages")
    own = [frame for frame in others if not is_library.search(frame[0])]
    summary = ": ".join([type(error).__name__, *[" ".join(text.split())[:400]] * bool(text)])
    if not others:
        return summary
    file, line = (own or others)[-1]
    return f"{summary} ({Path(file).name}, line {line})"


def format_names(names: Sequence[str]) -> str:
    """All of a few, or the first of many, for a message."""
    return (
        ", ".join(names)
        if len(names) <= 10
        else f"{', '.join(names[:5])} and {len(names) - 5:,} more"
    )


def pluralize(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 sample" and "2,000 samples"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
