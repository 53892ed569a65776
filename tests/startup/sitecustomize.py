"""Python imports this in each process that a test starts, since conftest.py puts it on the path.

A short run otherwise spends over a third of its time in the garbage collector, which walks through
torch's modules again and again while they are imported, and once more at exit.
"""

import atexit
import gc
import os

gc.set_threshold(100_000)
atexit.register(gc.freeze)
if hasattr(os, "register_at_fork"):  # a sweep's trial asks the collector for its open files
    os.register_at_fork(after_in_child=lambda: atexit.unregister(gc.freeze))
