"""How the command has torch allocate."""

import os
import sys


def use_huge_pages() -> None:
    """Linux gives a large tensor fresh pages, and a fault for each 4 kB can outlast the work on it.

    torch reads this at its first allocation.
    """
    if "torch" not in sys.modules:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
