"""The generic task: plain supervised learning, for models and data that fit no other task."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from runner.errors import UserError
from runner.inputs import call_model
from runner.introspection import forward_parameters
from runner.outputs import USUAL_NAMES, outputs_by_name, split_outputs
from runner.samples import TARGET_NAMES, AttributeDict, Batch, Sample, map_tensors
from runner.storage.files import atomic_write
from runner.task import Task, Writer

_DTYPES = {torch.float64: torch.float32, torch.int32: torch.int64, torch.int16: torch.int64}


class GenericTask(Task):
    """Supervised learning on tensors or dicts, with any loss and any metrics.

    Args:
        target_key: The key of the target in a dataset's dicts, unless it is target, targets,
            label, labels or y.
        input_key: The key of the model's input in a dataset's dicts. Without it, the model gets
            the keys that its forward names.
        output_key: The name of the model's main output, if it has several and this is not logits,
            flow, out, output, prediction or pred.
    """

    options_in_graph = ("output_key",)
    weight_options = ("input_key", "output_key")
    teacher_flags = ("output_key",)
    # For a subclass whose constructor does not call this one.
    _input_key: str | None = None
    _output_key: str | None = None
    _has_teacher = False

    def __init__(
        self,
        target_key: str | None = None,
        input_key: str | None = None,
        output_key: str | None = None,
    ) -> None:
        self._target_key, self._input_key, self._output_key = target_key, input_key, output_key

    def prepare(self, item: Any, phase: str) -> Sample:
        """Convert an item: inputs alone, (inputs, target), (input, ..., target) or a dict."""
        target = None
        if isinstance(item, Mapping):
            return self._from_dict(item, phase)
        if self._input_key:
            raise UserError(f"a sample is a {type(item).__name__}, not a dict", "input_key")
        if isinstance(item, tuple | list) and len(item) > 1:
            inputs, target = item[0] if len(item) == 2 else tuple(item[:-1]), item[-1]
        else:
            inputs = item[0] if isinstance(item, tuple | list) and item else item
        return Sample(_as_tensors(inputs), _as_tensors(target))

    def prepare_batch(self, collated: Any, phase: str) -> Sample:
        """Convert a batch, which has the same forms as an item."""
        return self.prepare(collated, phase)

    def _from_dict(self, item: Mapping[str, Any], phase: str) -> Sample:
        entries = f"a sample has {', '.join(map(str, item))}"
        key = self._target_key_in(item)
        may_lack_target = (
            self.model_has_own_loss or self.target_is_optional
        ) and not self._target_key
        if key is None and phase != "inference" and not may_lack_target:
            raise UserError(f"name the entry that is the target; {entries}", "target_key")
        rest = {name: _as_tensors(value) for name, value in item.items() if name != key}
        target = None if key is None else _as_tensors(item[key])
        if self._input_key:
            if self._input_key not in item:
                raise UserError(f"there is no entry {self._input_key}; {entries}", "input_key")
            extras = {n: v for n, v in rest.items() if n != self._input_key and torch.is_tensor(v)}
            return Sample(_as_tensors(item[self._input_key]), target, extras)
        # `_for_model` picks from these later. A subclass's `forward` would not expect them.
        if type(self) is GenericTask and phase == "inference":
            return Sample(AttributeDict(rest), target)
        if type(self) is GenericTask and self.model_has_own_loss:
            whole = AttributeDict(rest if key is None else {**rest, key: target})
            for_teacher: Any = {"teacher_inputs": AttributeDict(rest)} if self._has_teacher else {}
            return Sample(whole, target, for_teacher)
        return Sample(rest if len(rest) != 1 else next(iter(rest.values())), target)

    def _for_model(self, model: nn.Module, item: Mapping[str, Any], target: Any) -> Any:
        """Give a `forward(batch)` a dict item with its labels, and any other model the inputs."""
        parameters = [parameter.name for parameter in forward_parameters(model)]
        if parameters[:1] == ["batch"] and target is not None:
            return item
        key = None if target is None else self._target_key_in(item)
        rest = {name: value for name, value in item.items() if name != key}
        is_lone = len(rest) == 1 and next(iter(rest)) not in parameters
        return next(iter(rest.values())) if is_lone else rest

    def _target_key_in(self, item: Mapping[str, Any]) -> str | None:
        names = (self._target_key,) if self._target_key else TARGET_NAMES
        return next((name for name in names if name in item), None)

    def adapt_to_teacher(self, teacher: Self, datasets: Sequence[Any], clean_view: bool) -> None:
        super().adapt_to_teacher(teacher, datasets, clean_view)
        self._has_teacher = True  # It must not get the labels among its inputs.

    def forward(self, model: nn.Module, inputs: Any) -> Any:
        """Call the model. Several inputs become separate arguments, if its `forward` takes them."""
        return self.forward_with_target(model, inputs, None)

    def forward_with_target(self, model: nn.Module, inputs: Any, target: Any) -> Any:
        if isinstance(inputs, AttributeDict):
            inputs = self._for_model(model, inputs, target)
        output = call_model(model, inputs, target)
        if self._output_key:
            return split_outputs(output, (), self._output_key)
        return output

    def compute_loss(
        self, loss: nn.Module, output: Any, target: Any, extras: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        if type(loss).__module__.startswith("torch.nn."):
            output = split_outputs(output, USUAL_NAMES).main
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
    if hasattr(value, "batch_sizes"):  # A PackedSequence is a tuple, and must stay whole.
        return value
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
        if is_dataclass(prediction):
            prediction = outputs_by_name(prediction)
        if batch.outputs and torch.is_tensor(prediction):
            prediction = {"prediction": prediction, **batch.outputs}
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
