"""A .cfg's text as sections, whose errors name their lines."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from runner import UserError, read_text

_MAX_FILE_SIZE = 2**20
_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool"}
Number = TypeVar("Number", int, float)


@dataclass
class Section:
    """`options` holds each key's text and line."""

    kind: str
    line: int
    options: dict[str, tuple[str, int]] = field(default_factory=dict)

    def error_at(self, cause: str, key: str = "") -> UserError:
        return UserError(f"line {self.options.get(key, ('', self.line))[1]}: {cause}")

    def text(self, key: str, default: str = "") -> str:
        return self.options.get(key, (default, 0))[0]

    def numbers(self, key: str, kind: type[Number], low: float, high: float) -> list[Number]:
        words = re.findall(r"[^,\s]+", self.text(key))
        try:
            numbers = [kind(word) for word in words]
        except ValueError:
            numbers = []
        if not (
            numbers
            and all(math.isfinite(float(w)) for w in words)
            and low <= min(numbers) <= max(numbers) <= high
        ):
            whole = "whole " * (kind is int)
            got = f", not {self.text(key)[:60]!r}" * (key in self.options)
            raise self.error_at(
                f"[{self.kind}] needs {key}, in {whole}numbers from {low:,} to {high:,}{got}", key
            )
        return numbers

    def number(self, key: str, default: Number, low: float, high: float) -> Number:
        if key not in self.options:
            return default
        first, *others = self.numbers(key, type(default), low, high)
        if others:
            raise self.error_at(f"{key} takes one number, not {self.text(key)[:60]!r}", key)
        return first


def read_cfg(path: Path) -> list[Section]:
    return parse_cfg(read_text(path, _MAX_FILE_SIZE))


def parse_cfg(text: str) -> list[Section]:
    sections: list[Section] = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        line = re.split("[#;]", line)[0].strip().lower()
        key, equals, value = (part.strip() for part in line.partition("="))
        if line.startswith("[") and line.endswith("]"):
            kind = line[1:-1].strip()
            sections.append(Section(_ALIASES.get(kind, kind), number))
        elif equals and key and sections:
            sections[-1].options.setdefault(key, (value, number))  # as in Darknet, the first counts
        elif line:
            expected = "[section] or key=value" if sections else "[net]"
            raise UserError(f"line {number}: expected {expected}, not {line[:60]!r}")
    if not sections or sections[0].kind != "net":
        raise UserError("a .cfg starts with [net]")
    return sections


def format_cfg(sections: list[Section]) -> str:
    blocks = (
        "".join([f"[{s.kind}]\n", *(f"{key}={value}\n" for key, (value, _) in s.options.items())])
        for s in sections
    )
    return "\n".join(blocks)
