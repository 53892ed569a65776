"""Parses and writes Darknet .cfg files. Errors give the line number."""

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
    """One [section] of a .cfg. `options` maps each key to its value and its line number."""

    kind: str
    line: int
    options: dict[str, tuple[str, int]] = field(default_factory=dict)

    def error_at(self, cause: str, key: str = "") -> UserError:
        """Make an error that names the line of `key`, or else of the section."""
        return UserError(f"line {self.options.get(key, ('', self.line))[1]}: {cause}")

    def text(self, key: str, default: str = "") -> str:
        return self.options.get(key, (default, 0))[0]

    def numbers(self, key: str, kind: type[Number], low: float, high: float) -> list[Number]:
        """Parse a required list of numbers, each from `low` to `high`."""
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
            noun = "integers" if kind is int else "numbers"
            message = f"[{self.kind}] needs {key}, in {noun} from {low:,} to {high:,}"
            if key in self.options:
                message += f", not {self.text(key)[:60]!r}"
            raise self.error_at(message, key)
        return numbers

    def number(self, key: str, default: Number, low: float, high: float) -> Number:
        """Parse one optional number, of the same type as `default`."""
        if key not in self.options:
            return default
        first, *others = self.numbers(key, type(default), low, high)
        if others:
            raise self.error_at(f"{key} takes one number, not {self.text(key)[:60]!r}", key)
        return first


def read_cfg(path: Path) -> list[Section]:
    return parse_cfg(read_text(path, _MAX_FILE_SIZE))


def parse_cfg(text: str) -> list[Section]:
    """Split the text of a .cfg into sections, of which the first is [net]."""
    sections: list[Section] = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        line = re.split("[#;]", line)[0].strip().lower()
        key, equals, value = (part.strip() for part in line.partition("="))
        if line.startswith("[") and line.endswith("]"):
            kind = line[1:-1].strip()
            sections.append(Section(_ALIASES.get(kind, kind), number))
        elif equals and key and sections:
            sections[-1].options.setdefault(
                key, (value, number)
            )  # as in Darknet, the first one wins
        elif line:
            expected = "[section] or key=value" if sections else "[net]"
            raise UserError(f"line {number}: expected {expected}, not {line[:60]!r}")
    if not sections or sections[0].kind != "net":
        raise UserError("a .cfg must start with [net]")
    return sections


def format_cfg(sections: list[Section]) -> str:
    """Write sections as the text of a .cfg, without comments."""
    blocks = []
    for section in sections:
        options = "".join(f"{key}={value}\n" for key, (value, _) in section.options.items())
        blocks.append(f"[{section.kind}]\n{options}")
    return "\n".join(blocks)
