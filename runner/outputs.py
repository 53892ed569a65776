"""A model's named outputs: finding the main one, and passing the others to losses and metrics."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, NamedTuple

import torch

from runner.console import warn
from runner.errors import UserError, format_names, is_out_of_memory
from runner.samples import TARGET_NAMES, AttributeDict, tensors_in

#: The names of a main output, for a task that has none of its own.
USUAL_NAMES = ("logits", "flow", "out", "output", "prediction", "pred")


class NamedOutputs(NamedTuple):
    """What `Task.forward` returns for a model with several outputs.

    Args:
        main: What `compute_loss` and `prediction` get as the output.
        others: The other outputs. A loss or a metric gets those that its parameters name, and
            writers and previews find them in `Batch.outputs`.
    """

    main: Any
    others: Mapping[str, Any]


def split_outputs(output: Any, names: Sequence[str], key: str | None = None) -> NamedOutputs:
    """Split a dict, namedtuple or dataclass into its main output and the others.

    Any other output, such as a tensor, is the main one as it is.

    Args:
        output: What the model returned.
        names: The usual names of the main output. A lone output may have any name.
        key: The name that the user gave with `--output_key`, if any.
    """
    named = outputs_by_name(output)
    if named is None:
        if key is not None:
            kind = type(output).__name__
            raise UserError(f"--output_key {key}: the model returns a {kind}, which has no names")
        return NamedOutputs(output, {})
    main = key or _main_name(named, names)
    if main not in named:
        cause = "name one with --output_key"
        if key:
            cause = f"--output_key {key}: there is no such output"
        raise UserError(f"the model returns {format_names(list(named)) or 'no tensor'}; {cause}")
    return NamedOutputs(named.pop(main), named)


def outputs_by_name(output: Any) -> dict[str, Any] | None:
    """Return the entries with tensors of a dict, namedtuple or dataclass, or else None."""
    if isinstance(output, Mapping):
        entries = dict(output)
    elif isinstance(output, tuple) and hasattr(output, "_fields"):
        entries = dict(zip(output._fields, output, strict=True))
    elif dataclasses.is_dataclass(output):
        entries = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    else:
        return None
    return {str(name): value for name, value in entries.items() if tensors_in(value)}


def as_named_outputs(output: Any) -> NamedOutputs:
    """Read what `Task.forward` returned. A plain dict is the main output and the others at once."""
    if isinstance(output, NamedOutputs):
        return output
    return NamedOutputs(output, outputs_by_name(output) or {})


def gatherable(prediction: Any) -> Any:
    """Keep only what DataParallel can gather of named outputs: no dataclass, text or cache."""
    named = None if isinstance(prediction, tuple) else outputs_by_name(prediction)
    return prediction if named is None else AttributeDict(named)


def own_losses(outputs: NamedOutputs) -> dict[str, torch.Tensor]:
    """Find the losses that a model has computed itself, the one to minimise first.

    That is its output `loss` or `total_loss`, or else the sum of the scalars named like a loss.
    """
    main, others = outputs
    if _is_scalar(main) and not others:
        return {"loss": main}
    terms = {name: v for name, v in others.items() if "loss" in name.lower() and _is_scalar(v)}
    for name in ("loss", "total_loss", "loss_total"):
        if torch.is_tensor(others.get(name)):
            return {name: others[name], **terms}
    if terms:
        if len(terms) > 1:
            warn(f"the model returns no `loss`, so the sum of {format_names(list(terms))} is used")
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}
    scalars = list(filter(_is_scalar, main)) if isinstance(main, tuple | list) else []
    return {"loss": scalars[0]} if len(scalars) == 1 else {}


def call_with_outputs(
    function: Callable[..., Any],
    parameters: Sequence[Parameter],
    output: Any,
    target: Any,
    named: Mapping[str, Any],
) -> Any:
    """Call a loss or a metric with the output, the target and the `named` values that it takes.

    The target is the second argument, unless that is named and another parameter is left for it.
    """
    positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
    later = [p for p in parameters if p.name not in positional[:2]]
    keywords = {p.name: named[p.name] for p in later if p.name in named}
    if len(positional) < 2 or positional[1] not in named or positional[1] in TARGET_NAMES:
        return function(output, target, **keywords)
    first, second = positional[:2]
    left = [p.name for p in later if p.name not in named and p.default is p.empty]
    if left:
        return function(named.get(first, output), named[second], **keywords, **{left[0]: target})
    if first in TARGET_NAMES and keywords:
        return function(target, named[second], **keywords)
    return function(output, target, **keywords)


def main_output_after(error: Exception, parameters: Sequence[Parameter], output: Any) -> Any:
    """Pick the output for a loss or a metric that has failed on all of them together.

    That is the one which its first parameter names, or else the main one. If the error shows that
    the function does read the outputs by name, it is raised again.
    """
    reads_names = isinstance(error, KeyError) and any(isinstance(key, str) for key in error.args)
    if reads_names or outputs_by_name(output) is None or is_out_of_memory(error):
        raise error
    return split_outputs(output, (*(p.name for p in parameters[:1]), *USUAL_NAMES)).main


def _main_name(named: Mapping[str, Any], usual: Sequence[str]) -> str | None:
    candidates = [name for name, value in named.items() if not _is_scalar(value)]
    found = [name for name in usual if name in named]
    if found or len(candidates) == 1:
        return (found or candidates)[0]
    return None


def _is_scalar(value: Any) -> bool:
    return torch.is_tensor(value) and value.ndim == 0
