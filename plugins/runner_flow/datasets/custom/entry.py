"""The record that the CSV reader and the pattern matcher both produce."""

from pathlib import Path
from typing import NamedTuple

from runner_flow.datasets.pairs import Pair


class Entry(NamedTuple):
    """One listed pair with its optional mask. `sequence` is empty unless the user named one."""

    pair: Pair
    mask: Path | None = None
    sequence: str = ""
