"""The generic task: plain supervised learning, for models and data that fit no other task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.errors import UserError
from runner.introspection import signature_of
from runner.samples import Batch, Sample, map_tensors
from runner.storage.files import atomic_write
from runner.task import Task, Writer

_TARGET_KEYS = ("target", "targets", "label", "labels", "y")
_DTYPES = {torch.float64: torch.float32, torch.int32: torch.int64, torch.int16: torch.int64}


class GenericTask(Task):
    """Supervised learning on tensors or dicts, with any loss and any metrics.

    Args:
        target_key: The key of the target in a dataset's dicts, unless it is target, targets,
            label, labels or y.
    """

    def __init__(self, target_key: str | None = None) -> None:
        self._target_keys = (target_key,) if target_key else _TARGET_KEYS

    def prepare(self, item: Any, phase: str) -> Sample:
        """Convert a dataset item to a `Sample`: inputs, (input, ..., target) or a dict."""
        target = None
        if isinstance(item, Mapping):
            key = next((key for key in self._target_keys if key in item), None)
            if key is None and phase != "inference":
                raise UserError(
                    f"name the entry that is the target; a sample has {', '.join(map(str, item))}",
                    parameter="target_key",
                )
            rest = {name: value for name, value in item.items() if name != key}
            inputs, target = rest if len(rest) != 1 else next(iter(rest.values())), item.get(key)
        elif isinstance(item, tuple | list) and len(item) > 1:
            inputs, target = item[0] if len(item) == 2 else tuple(item[:-1]), item[-1]
        else:
            inputs = item[0] if isinstance(item, tuple | list) and item else item
        return Sample(_as_tensors(inputs), _as_tensors(target))

    def forward(self, model: nn.Module, inputs: Any) -> Any:
        """Call the model. Several inputs become separate arguments, if its `forward` takes them."""
        if not isinstance(inputs, Mapping | list | tuple):
            return model(inputs)
        declared = signature_of(model.forward).parameters.values()
        named = {p.name: p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        required = {name for name, p in named.items() if p.default is p.empty}
        if isinstance(inputs, Mapping) and required <= inputs.keys() and named.keys() & inputs:
            return model(**{name: inputs[name] for name in named if name in inputs})
        if isinstance(inputs, list | tuple) and len(required) <= len(inputs) <= len(named):
            return model(*inputs)
        return model(inputs)

    def compute_loss(
        self, loss: nn.Module, output: Any, target: Any, extras: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        if type(loss).__module__.startswith("torch.nn."):
            if not (torch.is_tensor(output) and torch.is_tensor(target)):
                raise UserError(
                    f"--loss {type(loss).__name__} compares two tensors, and got a "
                    f"{type(output).__name__} and a {type(target).__name__}; write a loss that "
                    "picks from them"
                )
            is_same_shape = output.squeeze().shape == target.squeeze().shape
            if is_same_shape and not isinstance(loss, nn.MultiLabelMarginLoss):
                target = target.reshape(output.shape).to(output)  # B against B×1 would broadcast
        return super().compute_loss(loss, output, target, extras)

    def writer(self, stem: Path, dataset: Any, rendering: bool) -> Writer:
        return ArrayWriter(Path(f"{stem}-predictions"))


def _as_tensors(value: Any) -> Any:
    """Convert nested numbers and arrays to tensors of torch's usual dtypes. Text is unchanged."""
    if isinstance(value, Mapping):
        return {key: _as_tensors(item) for key, item in value.items()}
    is_numbers = isinstance(value, list) and all(isinstance(v, int | float) for v in value)
    if isinstance(value, list | tuple) and not is_numbers:
        return [_as_tensors(item) for item in value]
    if isinstance(value, np.ndarray | np.number | np.bool_) and value.dtype.kind in "biufc":
        value = torch.from_numpy(np.array(value, order="C"))  # a copy, as strides may be negative
    elif is_numbers or isinstance(value, int | float):
        value = torch.tensor(value)
    return value.to(_DTYPES.get(value.dtype, value.dtype)) if torch.is_tensor(value) else value


class ArrayWriter:
    """Writes a .npy file for each sample, or a .npz file if the model returns several tensors."""

    def __init__(self, folder: Path) -> None:
        self.folders = [folder]

    def write(self, prediction: Any, batch: Batch) -> None:
        arrays = map_tensors(lambda tensor: tensor.cpu().numpy(), prediction)
        for row, index in enumerate(batch.indices):
            if isinstance(arrays, np.ndarray):
                with atomic_write(self.folders[0] / f"{index:06d}.npy") as file:
                    np.save(file, arrays[row])
            else:
                with atomic_write(self.folders[0] / f"{index:06d}.npz") as file:
                    np.savez(file, **_take_row(arrays, row, len(batch)))

    def finish(self, indices: list[int]) -> None: ...


def _take_row(arrays: Any, row: int, size: int) -> dict[str, Any]:
    named = arrays.items() if isinstance(arrays, Mapping) else enumerate(arrays)
    batched = [(k, a) for k, a in named if isinstance(a, np.ndarray) and a.shape[:1] == (size,)]
    return {str(name): array[row] for name, array in batched}
