"""Warnings about numbered files that do not make one even sequence."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from runner import warn

_LAST_NUMBER = re.compile(r"(.*?)(\d{1,18})(\D*)", re.DOTALL)


def warn_if_uneven(paths: Sequence[Path]) -> None:
    """Warn if files' names have several patterns, or if their numbers skip some."""
    patterns = Counter(re.sub(r"\d+", "#", path.stem) for path in paths)
    repeated = [pattern for pattern, count in patterns.items() if count > 1]
    if len(repeated) > 1:
        warn(f"the sequences {repeated[0]} and {repeated[1]} are read as one clip")
        return
    steps = {}
    for first, second in pairwise(paths):
        one, other = _LAST_NUMBER.fullmatch(first.stem), _LAST_NUMBER.fullmatch(second.stem)
        if one and other and one.group(1, 3) == other.group(1, 3):
            steps[first, second] = int(other[2]) - int(one[2])
    for usual, count in Counter(steps.values()).most_common(1):
        gaps = [pair for pair, step in steps.items() if step > usual > 0]
        if gaps and count >= 2 * len(gaps):  # Names that are timestamps have no usual step.
            warn(f"frames seem to be missing between {gaps[0][0]} and {gaps[0][1].name}")
