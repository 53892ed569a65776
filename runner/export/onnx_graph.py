"""ONNX export of a model, including its task's padding. onnxruntime checks it before writing."""

import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from runner.console import notice
from runner.errors import UserError, describe_exception, error_context, import_extra
from runner.model.model_and_loss import run_model
from runner.model.onnx_model import (
    DYNAMIC_AXES,
    DYNAMIC_MIN_SIDE,
    DYNAMIC_MULTIPLE,
    open_session,
    reporting_runtime_errors,
)
from runner.samples import Sample, map_tensors, tensors_in
from runner.storage.files import atomic_write
from runner.task import Task

_OPSET = 20
_OLDEST_TORCH = "2.7"
_RELATIVE_TOLERANCE = 1e-3
_MAX_FILE_SIZE = 2**31 - 2**26
#: A dynamic graph is traced at the first size, and checked at the others. Some code runs other
#: layers on long sides, which the tracer would not notice.
_TRACED_SIZE, _CHECKED_SIZES = (192, 320), ((128, 128), (128, 2048), (2048, 128))
#: A batch's input tensors, and PyTorch's outputs for them.
_TestCase = tuple[Sequence[Tensor], Sequence[Tensor]]


class _FlatModel(nn.Module):
    """Wraps the task's forward pass to take and return flat tuples of tensors, as ONNX needs."""

    def __init__(self, model: nn.Module, task: Task, layout: Any) -> None:
        super().__init__()
        self.model, self._task = model, task
        self._layout = map_tensors(lambda tensor: torch.empty(0), layout)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(tensors)
        inputs = map_tensors(lambda _: next(remaining), self._layout)
        output = run_model(self._task, self.model, inputs).main
        return tuple(tensors_in(self._task.raw_prediction(output)))


def write_onnx(
    path: Path,
    model: nn.Module,
    task: Task,
    samples: Sequence[Sample],
    metadata: Mapping[str, Any],
    dynamic: bool = False,
) -> None:
    """Export a model to ONNX and check it. Each value of `metadata` is stored as JSON.

    If `dynamic`, the last two axes of the inputs are a height and a width that may vary.
    """
    if torch.__version__ < _OLDEST_TORCH:  # torch's version compares by number
        raise UserError(
            f"ONNX export needs torch {_OLDEST_TORCH}, and this is {torch.__version__}; upgrade "
            "it, or export .safetensors"
        )
    for library in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(library, "export")
    if sum(tensor.nbytes for tensor in tensors_in(model.state_dict())) > _MAX_FILE_SIZE:
        raise UserError("the weights are over the limit of 2 GB for one ONNX file")
    # Trace with two samples, since a batch size of 1 would become fixed. Check with a third.
    three = [samples[number % len(samples)].inputs for number in range(3)]
    flat = _FlatModel(model, task, default_collate(three[:1])).eval()
    resized = []
    if dynamic:
        three = [_resize(one, _TRACED_SIZE) for one in three]
        resized = [_test_case(flat, [_resize(three[0], size)]) for size in _CHECKED_SIZES]
    mixed = [_test_case(flat, three[:2]), _test_case(flat, three[2:])]
    notice("Tracing the model, which can take minutes")
    try:
        graph, session, difference = _trace_and_check(flat, mixed, task, dynamic)
    except UserError:  # the model may call len(batch), which the tracer treats as a constant
        singles = [_test_case(flat, [one]) for one in three]
        graph, session, difference = _trace_and_check(flat, singles, task, dynamic)
        notice("The model's code fixes the size of a batch, so the file takes one sample at a time")
    for case in resized:
        with error_context(f"--dynamic: at {'×'.join(map(str, case[0][0].shape[-2:]))}"):
            difference = max(difference, _compare(session, case, task))
    with atomic_write(path) as file:
        file.write(graph + _metadata(metadata))  # protobuf merges concatenated messages
    for each in (*session.get_inputs(), *session.get_outputs()):
        notice(f"{each.name}: {'×'.join(map(str, each.shape))}, {each.type[len('tensor(') : -1]}")
    notice(f"onnxruntime agrees with PyTorch to {difference:.2g}")


def _resize(inputs: Any, size: tuple[int, int]) -> Any:
    """Bring a sample's images to another size, by cropping them or by tiling mirrored copies."""

    def resize(image: Tensor) -> Tensor:
        if image.ndim < 3:
            raise UserError(f"--dynamic is for images, and an input is {tuple(image.shape)}")
        margins = [(0, max(new - old, 0)) for old, new in zip(image.shape[-2:], size, strict=True)]
        padded = np.pad(image.numpy(), [(0, 0)] * (image.ndim - 2) + margins, "symmetric")
        return torch.from_numpy(padded[..., : size[0], : size[1]].copy())

    return map_tensors(resize, inputs)


def _test_case(flat: nn.Module, samples: Sequence[Any]) -> _TestCase:
    inputs = tensors_in(default_collate(list(samples)))
    try:
        with torch.no_grad():
            return inputs, flat(*inputs)
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        shapes = " and ".join(str(tuple(tensor.shape)) for tensor in inputs)
        cause = describe_exception(error)
        raise UserError(f"the model fails on a batch of {shapes}: {cause}") from None


def _trace_and_check(
    flat: nn.Module, cases: Sequence[_TestCase], task: Task, dynamic: bool
) -> tuple[bytes, Any, float]:
    """Trace the first case and check all. Return the graph, its session and the largest error."""
    graph = _trace(flat, cases[0][0], len(cases[0][1]), dynamic)
    session = open_session(graph)
    return graph, session, max(_compare(session, case, task) for case in cases)


def _trace(flat: nn.Module, inputs: Sequence[Tensor], outputs: int, dynamic: bool) -> bytes:
    try:
        with _silenced(), torch.no_grad():
            program = torch.onnx.export(
                flat,
                tuple(inputs),
                input_names=_numbered("input", len(inputs)),
                output_names=_numbered("output", outputs),
                dynamic_shapes=(_dynamic_axes(inputs, dynamic),),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
                optimize=False,
            )
            assert program
            proto = program.model_proto
            with suppress(Exception):  # the optimizer fails on some valid graphs; keep those as is
                program.optimize()
                proto = program.model_proto
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise UserError(
            f"the model cannot be traced for ONNX: {describe_exception(cause)}. Look for Python "
            "that branches on a tensor's values, or export .safetensors"
        ) from None
    return _serialise(proto, dynamic)


def _dynamic_axes(inputs: Sequence[Tensor], dynamic: bool) -> tuple[dict[int, Any] | None, ...]:
    """Tell the tracer which axes of each input may vary."""
    # For sides of any length, the tracer takes many minutes to reason about the padding.
    smallest = DYNAMIC_MIN_SIDE // DYNAMIC_MULTIPLE
    sides = [DYNAMIC_MULTIPLE * torch.export.Dim(name, min=smallest, max=256) for name in "hw"]
    by_input = []
    for tensor in inputs:
        axes: dict[int, Any] = {0: torch.export.Dim.AUTO} if len(tensor) > 1 else {}
        if dynamic:
            axes |= {tensor.ndim - 2: sides[0], tensor.ndim - 1: sides[1]}
        by_input.append(axes or None)
    return tuple(by_input)


def _serialise(proto: Any, dynamic: bool) -> bytes:
    """Serialise the ONNX graph. Name its dynamic axes, and drop tracebacks (local paths)."""
    for node in proto.graph.node:
        del node.metadata_props[:]
    axes = proto.graph.input[0].type.tensor_type.shape.dim
    names = {axes[0].dim_param: "batch"}
    if dynamic:
        names |= {axes[-2].dim_param: DYNAMIC_AXES[0], axes[-1].dim_param: DYNAMIC_AXES[1]}
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param and dimension.dim_param in names:
                dimension.dim_param = names[dimension.dim_param]
    return bytes(proto.SerializeToString())


def _metadata(metadata: Mapping[str, Any]) -> bytes:
    import onnx

    proto = onnx.ModelProto()
    for name, value in metadata.items():
        proto.metadata_props.add(key=name, value=json.dumps(value))
    return bytes(proto.SerializeToString())


def _numbered(word: str, count: int) -> list[str]:
    return [word] if count == 1 else [f"{word}{number + 1}" for number in range(count)]


def _compare(session: Any, case: _TestCase, task: Task) -> float:
    """Return onnxruntime's largest difference from PyTorch, or raise if it is too large."""
    inputs, expected = case
    given = dict(zip(_numbered("input", len(inputs)), inputs, strict=True))
    with reporting_runtime_errors():
        found = session.run(None, {i.name: given[i.name].numpy() for i in session.get_inputs()})
    largest = 0.0
    for theirs, ours in zip(map(torch.as_tensor, found), expected, strict=True):
        if theirs.shape != ours.shape:
            raise UserError(
                f"onnxruntime gives {tuple(theirs.shape)} where PyTorch gives {tuple(ours.shape)}, "
                "so nothing was written"
            )
        if ours.numel():
            difference = float((theirs.double() - ours.double()).abs().max())
            magnitude = float(ours.double().abs().max())
            allowed = task.export_tolerance or _RELATIVE_TOLERANCE * magnitude
            if not difference <= allowed:  # so that NaN fails too
                raise UserError(
                    f"onnxruntime differs from PyTorch by {difference:.3g}, and {allowed:.3g} is "
                    "allowed, so nothing was written"
                )
            largest = max(largest, difference)
    return largest


@contextmanager
def _silenced() -> Iterator[None]:
    """Silence the exporter, which logs its internals and prints the whole graph when it fails."""
    before, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(before)
