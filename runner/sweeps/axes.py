"""`--vary FLAG=SPEC`: a list of values, or a range of numbers."""

import json
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from runner.components.text import Words, to_plain
from runner.components.values import ValueType
from runner.config.options import ALIASES
from runner.errors import UserError

MOST_POINTS = 100_000
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"\s*({_NUMBER})\s*\.\.\s*({_NUMBER})\s*((?::[^:]*)*)")
_ITEM = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|\[([^][]*)]|\(([^()]*)\)|([^,]*))\s*(,|\Z)""")
_FORMS = "write FLAG=A,B,C or FLAG=LOW..HIGH"


@dataclass(frozen=True)
class Choices:
    flag: str
    values: tuple[Any, ...]

    def typed(self, value_type: ValueType) -> "Choices":
        """With plain values in place of words, and each of them once."""
        read = [to_plain(value_type.read_given(raw, f"--vary {self.flag}")) for raw in self.values]
        return replace(self, values=tuple({key_of(value): value for value in read}.values()))

    def holds(self, value: Any) -> bool:
        return key_of(value) in map(key_of, self.values)


@dataclass(frozen=True)
class Range:
    """With both its ends.

    Args:
        points: How many evenly spread values a grid takes.
        gain: How strongly evolution changes it.
    """

    flag: str
    low: float
    high: float
    is_log: bool = False
    points: int | None = None
    gain: float = 1.0
    is_whole: bool = False

    def typed(self, value_type: ValueType) -> "Range":
        """Of whole numbers, if the flag reads both ends as such."""
        context = f"--vary {self.flag}"
        ends = [value_type.read_given(end, context) for end in (self.low, self.high)]
        if not all(type(end) in (int, float) for end in ends):
            raise UserError(f"{context}: a range needs a flag that takes one number; list values")
        return replace(self, low=ends[0], high=ends[1], is_whole={*map(type, ends)} == {int})

    def holds(self, value: Any) -> bool:
        return type(value) in (int, float) and self.low <= value <= self.high

    @property
    def values(self) -> tuple[float, ...]:
        """A grid's."""
        if self.points:
            shares = (index / (self.points - 1) for index in range(1, self.points - 1))
            inner = [self.at(share) for share in shares]
            return tuple(dict.fromkeys([self.nearest(self.low), *inner, self.nearest(self.high)]))
        if self.is_whole and self.high - self.low < MOST_POINTS:
            return tuple(range(int(self.low), int(self.high) + 1))
        raise UserError(f"--vary {self.flag}: a grid needs a number of points, as in LOW..HIGH:5")

    def at(self, share: float) -> float:
        if self.is_log:
            return self.nearest(self.low ** (1 - share) * self.high**share)
        return self.nearest(self.low * (1 - share) + self.high * share)

    def nearest(self, value: float) -> float:
        """Within the range, and of no more digits than tell a thousand values of it apart."""
        if self.is_whole:
            return min(max(round(value), int(self.low)), int(self.high))
        if self.low < value < self.high:
            narrowness = max(abs(self.low), abs(self.high)) / (self.high - self.low)
            value = float(f"{value:.{4 + max(round(math.log10(narrowness)), 0)}g}")
        return float(min(max(value, self.low), self.high))


Axis = Choices | Range


def key_of(value: Any) -> str:
    """Equal for equal plain values, among which true is not 1."""
    return json.dumps(value, sort_keys=True)


def parse_axis(word: str) -> Axis:
    name, equals, specification = word.partition("=")
    flag = name.strip().removeprefix("--").replace("-", "_")
    flag = ALIASES.get(f"--{flag}", flag)
    if not (equals and flag.isidentifier()):
        raise UserError(f"--vary {word[:80]}: {_FORMS}, in quotes if there are spaces")
    try:
        if match := _RANGE.fullmatch(specification):
            return _range(flag, *match.groups())
        if re.fullmatch(
            rf"{_NUMBER}(:|\.\.|-){_NUMBER}([:,].*)?|{_NUMBER}\.\.+|\.\.{_NUMBER}", specification
        ):
            raise UserError("a range is LOW..HIGH, with :log or :POINTS after it if you like")
        return Choices(flag, _items(specification))
    except UserError as error:
        raise UserError(f"--vary {flag}: {error}") from None


def _range(flag: str, first: str, last: str, options: str) -> Range:
    low, high = (
        int(end) if re.fullmatch(r"[-+]?\d{1,18}", end) else float(end) for end in (first, last)
    )
    if not low < high or not math.isfinite(high - low):
        raise UserError(f"a range goes from a lower finite number to a higher; got {first}..{last}")
    axis = Range(flag, low, high)
    for option in (option.strip().lower() for option in options.split(":")[1:]):
        if option in ("log", "linear"):
            axis = replace(axis, is_log=option == "log")
        elif re.fullmatch(r"\d{1,9}", option) and 2 <= int(option) <= MOST_POINTS:
            axis = replace(axis, points=int(option))
        elif re.fullmatch(rf"gain={_NUMBER}", option) and 0 <= float(option[5:]) <= 100:
            axis = replace(axis, gain=float(option[5:]))
        else:
            raise UserError(
                f"after a range may come :log, :POINTS (2 to {MOST_POINTS:,}) and :gain=G "
                f"(0 to 100); got :{option[:40]}"
            )
    if axis.is_log and low <= 0:
        raise UserError("a logarithmic range starts above 0")
    return axis


def _items(text: str) -> tuple[Words, ...]:
    """Brackets hold the several words of one value, and quotes keep a comma in a word."""
    items, position = [], 0
    while True:
        match = _ITEM.match(text, position)
        assert match  # its last choice takes anything
        double, single, square, rounded, plain, comma = match.groups()
        if plain is None:
            inner = square if rounded is None else rounded
            words = [double or single or ""] if inner is None else inner.replace(",", " ").split()
        elif not plain.strip():
            raise UserError(f"a value is missing; {_FORMS}, with no space after a comma")
        elif plain.lstrip()[0] in "[(\"'":
            raise UserError(f"{plain.strip()[:40]} opens a bracket or a quote that does not end it")
        else:
            words = [plain.strip()]
        items.append(Words(words))
        if not comma:
            return tuple(items)
        position = match.end()
