"""How the command has torch allocate. A fault for each fresh page can outlast the work on it."""

import ctypes
import os
import sys

#: For glibc's mallopt: a setting's number, its name in the environment, and its value.
_MALLOC = ((-1, "MALLOC_TRIM_THRESHOLD_", 256 * 2**20), (-3, "MALLOC_MMAP_THRESHOLD_", 32 * 2**20))


def tune_allocator() -> None:
    """What tensors of up to 32 MB free is kept for the next, not handed back to the system.

    A program that has imported torch before is left as it is, and so are the user's own settings.
    """
    if "torch" in sys.modules or sys.platform != "linux":
        return
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not any(name in os.environ for _, name, _ in _MALLOC):
        for number, _, value in _MALLOC:
            mallopt(number, value)
