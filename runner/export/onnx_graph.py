"""ONNX export of a model, including its task's padding. onnxruntime checks it before writing."""

import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from runner.console import notice
from runner.errors import UserError, describe_exception, import_extra
from runner.model.model_and_loss import run_model
from runner.samples import Sample, map_tensors, tensors_in
from runner.storage.files import atomic_write
from runner.task import Task

_OPSET = 20
_OLDEST_TORCH = "2.7"
_RELATIVE_TOLERANCE = 1e-3
_MAX_FILE_SIZE = 2**31 - 2**26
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
    path: Path, model: nn.Module, task: Task, samples: Sequence[Sample], facts: Mapping[str, Any]
) -> None:
    """Export a model to ONNX and check it. Each of `facts` becomes JSON in the file's metadata."""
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
    mixed = [_test_case(flat, three[:2]), _test_case(flat, three[2:])]
    notice("Tracing the model, which can take minutes")
    try:
        graph, session, difference = _trace_and_check(flat, mixed, task)
    except UserError:  # the model may call len(batch), which the tracer treats as a constant
        singles = [_test_case(flat, [one]) for one in three]
        graph, session, difference = _trace_and_check(flat, singles, task)
        notice("The model's code fixes the size of a batch, so the file takes one sample at a time")
    with atomic_write(path) as file:
        file.write(graph + _metadata(facts))  # protobuf merges concatenated messages
    for each in (*session.get_inputs(), *session.get_outputs()):
        notice(f"{each.name}: {'×'.join(map(str, each.shape))}, {each.type[len('tensor(') : -1]}")
    notice(f"onnxruntime agrees with PyTorch to {difference:.2g}")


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
    flat: nn.Module, cases: Sequence[_TestCase], task: Task
) -> tuple[bytes, Any, float]:
    """Trace the first case and check all. Return the graph, its session and the largest error."""
    graph = _trace(flat, cases[0][0], len(cases[0][1]))
    session = _session(graph)
    return graph, session, max(_compare(session, case, task) for case in cases)


def _trace(flat: nn.Module, inputs: Sequence[Tensor], outputs: int) -> bytes:
    try:
        with _silenced(), torch.no_grad():
            batch = tuple({0: torch.export.Dim.AUTO} if len(each) > 1 else None for each in inputs)
            program = torch.onnx.export(
                flat,
                tuple(inputs),
                input_names=_numbered("input", len(inputs)),
                output_names=_numbered("output", outputs),
                dynamic_shapes=(batch,),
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
    return _serialise(proto)


def _serialise(proto: Any) -> bytes:
    """Serialise the ONNX graph. Name its batch axis, and drop tracebacks (local paths)."""
    for node in proto.graph.node:
        del node.metadata_props[:]
    batch = proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        for dimension in value.type.tensor_type.shape.dim:
            if batch and dimension.dim_param == batch:
                dimension.dim_param = "batch"
    return bytes(proto.SerializeToString())


def _metadata(facts: Mapping[str, Any]) -> bytes:
    import onnx

    proto = onnx.ModelProto()
    for name, value in facts.items():
        proto.metadata_props.add(key=name, value=json.dumps(value))
    return bytes(proto.SerializeToString())


def _numbered(word: str, count: int) -> list[str]:
    return [word] if count == 1 else [f"{word}{number + 1}" for number in range(count)]


def _session(graph: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    with _reporting_runtime_errors():
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def _compare(session: Any, case: _TestCase, task: Task) -> float:
    """Return onnxruntime's largest difference from PyTorch, or raise if it is too large."""
    inputs, expected = case
    given = dict(zip(_numbered("input", len(inputs)), inputs, strict=True))
    with _reporting_runtime_errors():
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
def _reporting_runtime_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors have no common base class
        raise UserError(f"onnxruntime cannot run the model: {error!s:.400}") from None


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
