"""Calling a model with a batch's inputs and labels, by the names in its `forward`."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from runner.introspection import forward_parameters
from runner.samples import TARGET_NAMES, AttributeDict


def call_model(model: nn.Module, inputs: Any, target: Any = None) -> Any:
    """Call a model. Several inputs become separate arguments, if its `forward` takes them.

    Args:
        model: The model.
        inputs: A tensor, a list of them, or a dict whose keys `forward` may name.
        target: The labels, for a `forward` with a parameter such as `labels` or `targets`.
    """
    named = {parameter.name: parameter for parameter in forward_parameters(model)}
    required = {name for name, parameter in named.items() if parameter.default is parameter.empty}

    filled = set(inputs) if isinstance(inputs, Mapping) else set()
    if isinstance(inputs, list | tuple) and target is None and len(inputs) <= len(named):
        filled = set(list(named)[: len(inputs)])
    name = next((n for n in list(named)[1:] if n in TARGET_NAMES and n not in filled), None)
    labels = {name: target} if name and (target is not None or name in required) else {}
    required -= labels.keys()
    positions = list(named).index(name) if name and labels else len(named)
    spreads = positions > 1 or not labels  # Else a list, such as of images, is one argument.

    if isinstance(inputs, Mapping) and required <= inputs.keys() and named.keys() & inputs:
        output = model(**{name: inputs[name] for name in named if name in inputs}, **labels)
    elif isinstance(inputs, list | tuple) and len(required) <= len(inputs) <= positions and spreads:
        output = model(*inputs, **labels)
    else:
        output = model(inputs, **labels)
    # A library's mapping, such as transformers' output, keeps its attributes in later copies.
    is_special = isinstance(output, Mapping) and type(output) is not dict
    return AttributeDict(output) if is_special else output
