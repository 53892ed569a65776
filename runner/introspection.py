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


def named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """List a function's parameters, without `*args` and `**kwargs`."""
    try:
        declared = signature_of(function).parameters.values()
    except (TypeError, ValueError):  # TorchScript and built-in functions have no signature.
        return []
    return [p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def forward_parameters(module: Any) -> list[inspect.Parameter]:
    """List the named parameters of the `forward` of a module or of its class, without `self`."""
    declared = named_parameters(module.forward) if hasattr(module, "forward") else []
    return declared[1:] if inspect.isclass(module) else declared
