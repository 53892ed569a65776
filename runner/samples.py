"""Samples, batches and phases, and helpers for nested tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import groupby
from typing import Any

import torch
from torch.utils.data import default_collate


class Phase(StrEnum):
    """What a dataset is used for. Each member equals its name as a string."""

    TRAINING = "training"
    VALIDATION = "validation"
    INFERENCE = "inference"


@dataclass
class Sample:
    """One example, ready for batching.

    Args:
        inputs: What the model reads: a tensor, or lists and dicts of them.
        target: What the loss compares the output with; None without ground truth.
        extras: Further tensors by name. A loss gets those that its `forward` names.
    """

    inputs: Any
    target: Any = None
    extras: dict[str, torch.Tensor] = field(default_factory=dict)

    def shapes(self) -> dict[str, Any]:
        """Return the shapes of the input, the target and the extras, by name."""
        parts = {"input": self.inputs, "target": self.target, **self.extras}
        return {
            name: map_tensors(lambda tensor: tuple(tensor.shape), part)
            for name, part in parts.items()
            if part is not None
        }


@dataclass
class Batch:
    """Stacked samples of one shape.

    Args:
        inputs: The samples' `inputs`, with the batch as the first dimension.
        target: The samples' `target`, or None without ground truth.
        extras: The samples' `extras`, by name.
        indices: The samples' positions in the dataset.
    """

    inputs: Any
    target: Any
    extras: dict[str, torch.Tensor]
    indices: list[int]

    def __len__(self) -> int:
        return len(self.indices)

    def to(self, device: torch.device) -> "Batch":
        """Return a copy with all tensors on the device."""
        return self._map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def pin_memory(self) -> "Batch":
        """Return a copy in pinned memory. The DataLoader calls this."""
        return self._map(torch.Tensor.pin_memory)

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        inputs, target, extras = map_tensors(change, (self.inputs, self.target, self.extras))
        return replace(self, inputs=inputs, target=target, extras=extras)


def stack_by_shape(samples: list[tuple[int, Sample]]) -> list[Batch]:
    """Collate (index, sample) pairs. A new batch starts wherever the shape changes."""
    batches = []
    for _, run in groupby(samples, key=lambda numbered: _layout(numbered[1])):
        indices, group = zip(*run, strict=True)
        labelled = group[0].target is not None
        batches.append(
            Batch(
                inputs=default_collate([sample.inputs for sample in group]),
                target=default_collate([sample.target for sample in group]) if labelled else None,
                extras=default_collate([sample.extras for sample in group]),
                indices=list(indices),
            )
        )
    return batches


def _layout(sample: Sample) -> tuple[bool, list[str], list[torch.Size]]:
    shapes = [tensor.shape for tensor in tensors_in((sample.inputs, sample.target, sample.extras))]
    return sample.target is None, list(sample.extras), shapes


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Apply `change` to every tensor inside nested lists, tuples, namedtuples and dicts."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(change, item) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):  # a namedtuple
        return type(value)(*(map_tensors(change, item) for item in value))
    if isinstance(value, tuple) and hasattr(value, "n_fields"):  # such as torch.max returns
        return type(value)([map_tensors(change, item) for item in value])
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    """List every tensor inside nested lists, tuples and dicts, and their subclasses."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []
