"""Makes the processes that tests start collect garbage less often.

conftest.py puts this on their path. The collector would otherwise walk through torch's modules
again and again while they are imported, and once more at exit, which takes seconds.
"""

import atexit
import gc
import os

gc.set_threshold(100_000)
atexit.register(gc.freeze)
if hasattr(os, "register_at_fork"):  # a sweep's trial asks the collector for its open files
    os.register_at_fork(after_in_child=lambda: atexit.unregister(gc.freeze))
