"""A checkpoint as safetensors: the weights as tensors, and the rest as JSON in the metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from runner.errors import UserError, import_extra
from runner.files import write_whole

_OWN_METADATA = "runner"


def is_safetensors(start: bytes) -> bool:
    """Such a file starts with the length of a JSON object, in eight bytes, and then the object."""
    return start[4:9] == b"\0\0\0\0{"


def write_safetensors(path: Path, weights: Mapping[str, Any], others: Mapping[str, Any]) -> None:
    library = import_extra("safetensors.torch", "export")
    if odd := [name for name, value in weights.items() if not isinstance(value, torch.Tensor)]:
        raise UserError(f"safetensors holds only tensors, and the model's {odd[0]} is none")
    # Copies, since the format refuses two names for one tensor.
    tensors = {n: w.clone(memory_format=torch.contiguous_format) for n, w in weights.items()}
    with write_whole(path) as file:
        file.write(library.save(tensors, {"format": "pt", _OWN_METADATA: json.dumps(others)}))


def read_safetensors(path: Path) -> dict[str, Any]:
    library = import_extra("safetensors", "export")
    try:
        with library.safe_open(path, "pt") as file:
            names = file.keys()
            weights = {name: file.get_tensor(name) for name in names}
            return {
                **json.loads((file.metadata() or {}).get(_OWN_METADATA, "{}")),
                "state_dict": weights,
            }
    except (library.SafetensorError, ValueError, TypeError, RecursionError):
        raise UserError("the safetensors file is truncated or damaged") from None
