"""Plain supervised learning, for a model and data that belong to no task."""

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
_USUAL_TYPES = {torch.float64: torch.float32, torch.int32: torch.int64, torch.int16: torch.int64}


class GenericTask(Task):
    """Tensors or dicts in, a loss, any metrics.

    Args:
        target_key: Which entry of a dataset's dicts is the target, if it is none of target,
            targets, label, labels and y.
    """

    def __init__(self, target_key: str | None = None) -> None:
        self._target_keys = (target_key,) if target_key else _TARGET_KEYS

    def prepare(self, item: Any, phase: str) -> Sample:
        """A dataset gives inputs alone, (inputs, target), (input, input, ..., target) or a dict."""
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
        """Several inputs are spread over the parameters of `forward`, if it has them."""
        if not isinstance(inputs, Mapping | list | tuple):
            return model(inputs)
        declared = signature_of(model.forward).parameters
        named = {
            n: p for n, p in declared.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        required = {
            name for name, parameter in named.items() if parameter.default is parameter.empty
        }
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
            if output.squeeze().shape == target.squeeze().shape and not isinstance(
                loss, nn.MultiLabelMarginLoss
            ):
                target = target.reshape(output.shape).to(output)  # B against B×1 would broadcast
        return super().compute_loss(loss, output, target, extras)

    def writer(self, stem: Path, dataset: Any, rendering: bool) -> Writer:
        return ArrayWriter(Path(f"{stem}-predictions"))


def _as_tensors(value: Any) -> Any:
    """In the types that torch's layers and losses expect. Text stays as it is."""
    if isinstance(value, Mapping):
        return {key: _as_tensors(item) for key, item in value.items()}
    is_numbers = isinstance(value, list) and all(isinstance(v, int | float) for v in value)
    if isinstance(value, list | tuple) and not is_numbers:
        return [_as_tensors(item) for item in value]
    if isinstance(value, np.ndarray | np.number | np.bool_) and value.dtype.kind in "biufc":
        value = torch.from_numpy(np.array(value, order="C"))  # a view may run backwards
    elif is_numbers or isinstance(value, int | float):
        value = torch.tensor(value)
    return value.to(_USUAL_TYPES.get(value.dtype, value.dtype)) if torch.is_tensor(value) else value


class ArrayWriter:
    """A .npy file for each sample, or a .npz if the model returns several tensors."""

    def __init__(self, folder: Path) -> None:
        self.folders = [folder]

    def write(self, prediction: Any, batch: Batch) -> None:
        arrays = map_tensors(lambda tensor: tensor.cpu().numpy(), prediction)
        is_single = isinstance(arrays, np.ndarray)
        for row, index in enumerate(batch.indices):
            with atomic_write(
                self.folders[0] / f"{index:06d}.np{'y' if is_single else 'z'}"
            ) as file:
                if is_single:
                    np.save(file, arrays[row])
                else:
                    np.savez(file, **_rows(arrays, row, len(batch)))

    def finish(self, indices: list[int]) -> None: ...


def _rows(arrays: Any, row: int, rows: int) -> dict[str, Any]:
    named = arrays.items() if isinstance(arrays, Mapping) else enumerate(arrays)
    return {
        str(name): array[row]
        for name, array in named
        if isinstance(array, np.ndarray) and array.shape[:1] == (rows,)
    }
