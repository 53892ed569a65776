"""Values as plain data and as text, in forms that `values` reads back."""

import shlex
from enum import Enum
from pathlib import Path
from typing import Any


class Words(list[str]):
    """What followed a flag on the command line, as opposed to a list that is typed already."""


class Url(str):
    """As a flag's type, an address such as s3://bucket/run, which a Path would spoil."""


def to_plain(value: Any, absolute: bool = False) -> Any:
    """`value` as YAML, JSON and a weights-only checkpoint can hold it."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, Url):
        return str(value)
    if isinstance(value, Path):
        return str(value.absolute() if absolute else value)
    if isinstance(value, list | tuple):
        return [to_plain(item, absolute) for item in value]
    return value


def to_words(value: Any) -> list[str]:
    """What one would type after the flag to get `value`."""
    plain = to_plain(value)
    items = plain if isinstance(plain, list) else [plain]
    return [",".join(to_words(item)) if isinstance(item, list) else str(item) for item in items]


def to_text(value: Any) -> str:
    return shlex.join(to_words(value))
