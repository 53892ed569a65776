"""Reading the signature of users' code."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Call `inspect.signature`, but tolerate annotations that only a type checker can resolve."""
    if sys.version_info >= (3, 14):  # It evaluates annotations only when they are read.
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)
