"""A model's named outputs: finding the main one, and passing the others to losses and metrics."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from runner.errors import UserError, format_names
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
        cause = (
            f"--output_key {key}: there is no such output" if key else "name one with --output_key"
        )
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


def without_opaque_entries(output: Any) -> Any:
    """Copy a library's mapping, such as transformers' output, without objects like its cache."""
    if not isinstance(output, Mapping) or type(output) is dict:
        return output
    kept = (torch.Tensor, Mapping, list, tuple, str, int, float, type(None))
    return AttributeDict({name: item for name, item in output.items() if isinstance(item, kept)})


def own_losses(outputs: NamedOutputs) -> dict[str, torch.Tensor]:
    """Find the losses that a model has computed itself, the one to minimise first.

    That is its output `loss`, or else the sum of the scalars with "loss" in their names.
    """
    main, others = outputs
    if _is_scalar(main) and not others:
        return {"loss": main}
    terms = {name: v for name, v in others.items() if "loss" in name.lower() and _is_scalar(v)}
    if torch.is_tensor(others.get("loss")):
        return {"loss": others["loss"], **terms}
    if terms:
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}
    scalars = list(filter(_is_scalar, main)) if isinstance(main, tuple | list) else []
    return {"loss": scalars[0]} if len(scalars) == 1 else {}


def call_with_outputs(
    function: Callable[..., Any],
    parameters: Sequence[str],
    output: Any,
    target: Any,
    named: Mapping[str, Any],
) -> Any:
    """Call a loss or a metric with the output, the target and the `named` values that it takes.

    `parameters` are its parameters' names. The target need not be the second of them.
    """
    if len(parameters) < 3 or parameters[1] not in named or parameters[1] in TARGET_NAMES:
        return function(output, target, **{n: named[n] for n in parameters[2:] if n in named})
    arguments = {name: named[name] for name in parameters if name in named}
    if parameters[0] not in (*named, *TARGET_NAMES):
        arguments[parameters[0]] = output
    unfilled = [name for name in parameters if name not in arguments]
    return function(**arguments, **dict.fromkeys(unfilled[:1], target))


def main_output_for(parameters: Sequence[str], output: Any) -> Any:
    """Pick the output that a function's first parameter names, or else the main one."""
    return split_outputs(output, (*parameters[:1], *USUAL_NAMES)).main


def _main_name(named: Mapping[str, Any], usual: Sequence[str]) -> str | None:
    candidates = [name for name, value in named.items() if not _is_scalar(value)]
    found = [name for name in usual if name in named]
    if found or len(candidates) == 1:
        return (found or candidates)[0]
    return None


def _is_scalar(value: Any) -> bool:
    return torch.is_tensor(value) and value.ndim == 0
