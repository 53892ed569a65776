"""`Entry`: one frame pair of `FlowPairs`, as listed by a CSV file or matched by glob patterns."""

from pathlib import Path
from typing import NamedTuple

from runner_flow.datasets.pairs import Pair


class Entry(NamedTuple):
    """One frame pair's files, its optional validity mask, and its sequence name ("" if none)."""

    pair: Pair
    mask: Path | None = None
    sequence: str = ""
