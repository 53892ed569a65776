"""`OnnxModel`: an exported model, for scoring and using the file that is deployed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from runner.checkpoint.onnx_file import SETTINGS_KEY
from runner.errors import UserError, import_extra, pluralize
from runner.model.openvino_backend import OpenVinoBackend

#: With `runner export --dynamic`, heights and widths are multiples of the first, from the second.
DYNAMIC_MULTIPLE, DYNAMIC_MIN_SIDE = 64, 128
#: The names of those two axes in the graph.
DYNAMIC_AXES = ("height", "width")
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class OnnxModel(nn.Module):
    """The ONNX file in --weights. It runs in fp32 on the CPU, and cannot be trained.

    Args:
        backend: The runtime. openvino is often faster, and needs the extra of that name.
    """

    def __init__(self, backend: Literal["onnxruntime", "openvino"] = "onnxruntime") -> None:
        super().__init__()
        self._backend = backend
        self._openvino: OpenVinoBackend | None = None
        self._graph = torch.empty(0, dtype=torch.uint8)
        self._session: Any = None
        #: Each input's shape, with a name or None for a side of any length.
        self.input_shapes: list[list[int | str | None]] = []
        #: What the height and the width must be multiples of, if they are dynamic.
        self.size_multiple = 1
        #: Their lower limit, likewise.
        self.smallest_size = 1

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        """Return the graph's output, or a tuple if it has several."""
        self._check(inputs)
        if any(shape[:1] == [1] for shape in self.input_shapes):  # It takes one sample at a time.
            runs = map(self._run, zip(*(each.split(1) for each in inputs), strict=True))
            outputs = [torch.cat(parts) for parts in zip(*runs, strict=True)]
        else:
            outputs = self._run(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run(self, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        arrays = {}
        for declared, tensor in zip(self._session.get_inputs(), inputs, strict=True):
            name = declared.type.removeprefix("tensor(").removesuffix(")")
            arrays[declared.name] = tensor.cpu().numpy().astype(_NUMPY_NAMES.get(name, name), "C")
        if self._openvino:
            outputs = self._openvino(arrays)
        else:
            with reporting_runtime_errors():
                outputs = self._session.run(None, arrays)
        return [torch.as_tensor(each, device=inputs[0].device) for each in outputs]

    def _check(self, inputs: tuple[Tensor, ...]) -> None:
        if self._session is None:
            raise UserError("--model OnnxModel: name an ONNX file with --weights")
        if len(inputs) != len(self.input_shapes):
            wanted = pluralize(len(self.input_shapes), "input")
            raise UserError(f"the ONNX file takes {wanted}, and this task gives {len(inputs)}")
        for shape, tensor in zip(self.input_shapes, inputs, strict=True):
            sides = zip(shape[1:], tensor.shape[1:], strict=False)
            if len(shape) != tensor.ndim or not all(self._fits(*pair) for pair in sides):
                wanted, given = ("×".join(map(str, each[1:])) for each in (shape, tensor.shape))
                raise UserError(
                    f"the ONNX file takes inputs of {wanted}, and these are {given}; check --task, "
                    "or export it with another --size or with --dynamic"
                )

    # The graph is the module's state, so that it is loaded and hashed as weights are.

    def translate_weights(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """Turn a checkpoint's `graph`, the file's bytes, into the module's extra state."""
        return {"_extra_state": dict(weights)} if "graph" in weights else weights

    def get_extra_state(self) -> dict[str, Tensor]:
        """Return the graph, for `state_dict`."""
        return {"graph": self._graph}

    def set_extra_state(self, state: Mapping[str, Tensor]) -> None:
        """Load the graph into the runtime."""
        self._graph = state["graph"]
        graph = self._graph.numpy().tobytes()
        self._session = open_session(graph)
        self._openvino = OpenVinoBackend(graph) if self._backend == "openvino" else None
        self.input_shapes = [each.shape for each in self._session.get_inputs()]
        # Other programs give their axes the same names, without these limits.
        is_ours = SETTINGS_KEY in self._session.get_modelmeta().custom_metadata_map
        if is_ours and any(tuple(shape[-2:]) == DYNAMIC_AXES for shape in self.input_shapes):
            self.size_multiple, self.smallest_size = DYNAMIC_MULTIPLE, DYNAMIC_MIN_SIDE

    def _fits(self, declared: int | str | None, length: int) -> bool:
        if declared in DYNAMIC_AXES:
            return length >= self.smallest_size and length % self.size_multiple == 0
        return not isinstance(declared, int) or declared == length


def open_session(graph: bytes) -> Any:
    """Load a serialised graph into onnxruntime, on the CPU and with as many threads as torch."""
    onnxruntime = import_extra("onnxruntime", "export")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    # Its idle threads would take the cores from torch's.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with reporting_runtime_errors():
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


@contextmanager
def reporting_runtime_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors have no common base class
        raise UserError(f"onnxruntime cannot run the model: {error!s:.400}") from None
