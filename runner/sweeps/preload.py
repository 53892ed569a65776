"""Imported only by the server that trials are forked from, which spares each some seconds."""

import gc
import signal
from contextlib import suppress
from importlib import import_module

# It ends with the sweep. Until then it has to tell how the trials have ended.
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
for module in ("runner.sweeps.process", "torch._dynamo", "matplotlib.figure"):
    with suppress(ImportError):
        import_module(module)
gc.freeze()  # so that the trials share these pages, and never look through them
