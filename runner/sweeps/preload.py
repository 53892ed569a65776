"""Modules that the trials' fork server imports once, which saves each trial a few seconds."""

import gc
import signal
from contextlib import suppress
from importlib import import_module

# The server ends with the sweep. Until then it must live, to report the trials' exit codes.
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
for module in ("runner.sweeps.process", "torch._dynamo", "matplotlib.figure"):
    with suppress(ImportError):
        import_module(module)
gc.freeze()  # the trials then share this memory, and their garbage collectors skip it
