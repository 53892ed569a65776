"""Tuning glibc's malloc to reuse memory. Page faults can cost more than the computation itself."""

import ctypes
import os
import sys

#: For glibc's mallopt: a setting's number, its name in the environment, and its value.
_MALLOC = ((-1, "MALLOC_TRIM_THRESHOLD_", 256 * 2**20), (-3, "MALLOC_MMAP_THRESHOLD_", 32 * 2**20))


def tune_allocator() -> None:
    """Make malloc reuse the memory of freed tensors of up to 32 MB, and not return it to the OS.

    It does nothing if torch is imported already, or if the user has tuned malloc.
    """
    if "torch" in sys.modules or sys.platform != "linux":
        return
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not any(name in os.environ for _, name, _ in _MALLOC):
        for number, _, value in _MALLOC:
            mallopt(number, value)
