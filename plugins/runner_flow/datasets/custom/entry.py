from pathlib import Path
from typing import NamedTuple

from runner_flow.datasets.pairs import Pair


class Entry(NamedTuple):
    """A pair as it was listed. `sequence` is empty unless the user named one."""

    pair: Pair
    mask: Path | None = None
    sequence: str = ""
