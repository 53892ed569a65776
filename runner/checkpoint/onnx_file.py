"""Reading an ONNX file as a checkpoint, whose model is `OnnxModel`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.console import warn
from runner.errors import UserError, import_extra

#: The metadata entry with the task's settings. Each of the other entries is dataset metadata.
SETTINGS_KEY = "runner"
#: Protocol Buffers cannot be larger.
_MAX_BYTES = 2**31


def read_onnx(path: Path) -> dict[str, Any]:
    """Return an ONNX file's contents under a checkpoint's keys."""
    onnx = import_extra("onnx", "export")
    protobuf = import_extra("google.protobuf.message", "export")
    if path.stat().st_size > _MAX_BYTES:
        raise UserError("it is over the limit of 2 GB for one ONNX file")
    graph = np.fromfile(path, np.uint8)
    try:
        proto = onnx.load_model_from_string(graph.tobytes())
    except protobuf.DecodeError:
        raise UserError("the ONNX file is truncated or damaged") from None
    if not proto.graph.output:
        raise UserError("the ONNX file is truncated or damaged")
    if any(map(onnx.external_data_helper.uses_external_data, proto.graph.initializer)):
        raise UserError("its weights are in another file; save the model as one file")

    facts = {}
    for entry in proto.metadata_props:
        with suppress(ValueError, RecursionError):  # Other programs store plain text.
            facts[entry.key] = json.loads(entry.value)
    stored = facts.pop(SETTINGS_KEY, None)
    if stored is None:
        warn(
            f"{path} does not name its task, so give --task unless it is for flow. It must do its "
            "own normalisation, as a file from `runner export` does"
        )
        stored = {"config": {}}
    if not (isinstance(stored, dict) and isinstance(stored.get("config"), dict)):
        raise UserError("its stored config is damaged")
    return {
        "runner_format": 1,
        "history": [{"weights": path.name}],
        **stored,
        "config": stored["config"] | {"model": "OnnxModel"},
        "facts": facts,
        "state_dict": {"graph": torch.from_numpy(graph)},
    }
