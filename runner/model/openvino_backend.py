"""Running an ONNX graph with OpenVINO, in fp32 on the CPU."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from runner.errors import UserError, import_extra

#: Importing this part of OpenVINO sends usage statistics. The runtime works without it.
_CONVERTER = "openvino.tools.ovc"


class OpenVinoBackend:
    """Compiles a graph for each shape of its inputs, since fixed shapes run faster."""

    def __init__(self, graph: bytes) -> None:
        self._core, self._graph = _import_openvino().Core(), graph
        self._compiled: dict[tuple[tuple[int, ...], ...], Any] = {}

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Return the graph's outputs for its inputs by name."""
        shapes = tuple(array.shape for array in inputs.values())
        try:
            if shapes not in self._compiled:
                self._compiled[shapes] = self._compile(inputs)
            return list(self._compiled[shapes](dict(inputs)).to_tuple())
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            raise UserError(f"OpenVINO cannot run the model: {cause[-400:]}") from None

    def _compile(self, inputs: Mapping[str, np.ndarray]) -> Any:
        model = self._core.read_model(self._graph)
        model.reshape({name: list(array.shape) for name, array in inputs.items()})
        # By default it takes bf16 where the CPU has it, even for coordinates, which spoils flow.
        settings = {"INFERENCE_PRECISION_HINT": "f32"}
        threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
        return self._core.compile_model(model, "CPU", settings | threads)


def _import_openvino() -> Any:
    if _CONVERTER in sys.modules:
        return import_extra("openvino", "openvino")
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        return import_extra("openvino", "openvino")
    finally:
        del sys.modules[_CONVERTER]
