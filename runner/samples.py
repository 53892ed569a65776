"""Samples, batches and phases, and helpers for nested tensors."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from enum import StrEnum
from itertools import groupby
from typing import Any

import torch
from torch.utils.data import default_collate

#: The usual names of the labels, as a dict's key or a parameter of `forward`.
TARGET_NAMES = ("target", "targets", "label", "labels", "y")


class AttributeDict(dict[str, Any]):
    """A dict whose entries can also be read as attributes, like the object that it came from."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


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
        outputs: The model's other outputs by name, without gradients, once it has run on the batch.
    """

    inputs: Any
    target: Any
    extras: dict[str, torch.Tensor]
    indices: list[int]
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)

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
        return replace(self, inputs=inputs, target=target, extras=extras, outputs={})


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


def grouped_by_shape(samples: list[tuple[int, Sample]]) -> list[tuple[int, Sample]]:
    """Reorder (index, sample) pairs so that `stack_by_shape` makes as few batches as possible."""
    layouts = [_layout(sample) for _, sample in samples]
    return sorted(samples, key=lambda numbered: layouts.index(_layout(numbered[1])))


def _layout(sample: Sample) -> tuple[bool, list[str], list[torch.Size]]:
    shapes = [tensor.shape for tensor in tensors_in((sample.inputs, sample.target, sample.extras))]
    return sample.target is None, list(sample.extras), shapes


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Apply `change` to every tensor inside nested lists, tuples, dicts and dataclasses."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        entries = {key: map_tensors(change, item) for key, item in value.items()}
        return AttributeDict(entries) if isinstance(value, AttributeDict) else entries
    if type(value) in (list, tuple):
        return type(value)(map_tensors(change, item) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):  # a namedtuple
        return type(value)(*(map_tensors(change, item) for item in value))
    if isinstance(value, tuple) and hasattr(value, "n_fields"):  # such as torch.max returns
        return type(value)([map_tensors(change, item) for item in value])
    if _is_dataclass_instance(value):
        value = copy.copy(value)
        for each in fields(value):  # `replace` would run `__post_init__` again.
            object.__setattr__(value, each.name, map_tensors(change, getattr(value, each.name)))
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    """List every tensor inside nested lists, tuples, dicts and dataclasses."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif _is_dataclass_instance(value):
        value = [getattr(value, each.name) for each in fields(value)]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def _is_dataclass_instance(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)
