"""Formatting flag values as plain data and as text, which `values.py` can parse again."""

import shlex
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any


class Words(list[str]):
    """The unparsed words that followed a flag on the command line."""


class Url(str):
    """A flag type for addresses such as s3://bucket/run, whose slashes `Path` would merge."""


def to_plain(value: Any, absolute: bool = False) -> Any:
    """Convert a value to types that YAML, JSON and a weights-only checkpoint can hold."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, Url):
        return str(value)
    if isinstance(value, Path):
        return str(value.absolute() if absolute else value)
    if isinstance(value, list | tuple):
        return [to_plain(item, absolute) for item in value]
    if isinstance(value, Mapping) and is_plain(dict.fromkeys(value)):
        return {to_plain(key): to_plain(item, absolute) for key, item in value.items()}
    return value


def is_plain(value: Any) -> bool:
    """Tell whether `to_plain` can convert a value, which it cannot for a tensor or a module."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    if isinstance(value, Mapping):
        has_plain_keys = not any(isinstance(key, tuple) for key in value)
        return has_plain_keys and all(map(is_plain, value.items()))
    return value is None or isinstance(value, str | int | float | Enum | Path)


def to_words(value: Any) -> list[str]:
    """Return the words that one would type after a flag to get `value`."""
    plain = to_plain(value)
    if isinstance(plain, dict):
        return [f"{key}={','.join(to_words(item))}" for key, item in plain.items()]
    items = plain if isinstance(plain, list) else [plain]
    return [",".join(to_words(item)) if isinstance(item, list) else str(item) for item in items]


def to_text(value: Any) -> str:
    return shlex.join(to_words(value))
