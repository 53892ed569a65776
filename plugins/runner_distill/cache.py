"""A cache of a teacher's outputs on disk."""

import hashlib
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from runner import Teacher, map_tensors, notice, tensors_in, warn, writing_to


class OutputCache:
    """Runs a teacher on the samples that it has not seen, and reads the others from a folder.

    Each sample has an .npz file, named by a hash of the teacher and of its input. So a file can
    never be out of date, and any runs and processes can share the folder.
    """

    def __init__(self, folder: Path, teacher: Teacher) -> None:
        self._folder, self._teacher = folder / teacher.fingerprint[:16], teacher
        notice(f"The teacher runs once on each sample, and its outputs are kept in {self._folder}")

    def outputs(self, inputs: Any) -> dict[str, Tensor]:
        """Return `Teacher.outputs` for a batch of inputs."""
        first = tensors_in(inputs)[0]
        # One at a time, since the rounding must not depend on which samples were cached.
        rows = [self._sample_outputs(_take_row(inputs, row)) for row in range(len(first))]
        return {name: torch.cat([row[name].to(first.device) for row in rows]) for name in rows[0]}

    def _sample_outputs(self, inputs: Any) -> dict[str, Tensor]:
        path = self._folder / f"{_hash(inputs)}.npz"
        if path.exists():
            try:
                with np.load(path, allow_pickle=False) as arrays:
                    return {name: torch.from_numpy(arrays[name]) for name in arrays.files}
            except Exception:  # NumPy and zipfile raise many kinds of error for a damaged file.
                warn(f"{self._folder} has damaged files, whose outputs are computed again")
        outputs = self._teacher.outputs(inputs)
        arrays = {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
        # Another process may be writing the same file, so the partial one has a name of its own.
        partial = path.with_name(f".{uuid4().hex}.partial.npz")
        with writing_to(path):
            self._folder.mkdir(parents=True, exist_ok=True)
            np.savez(partial, **arrays)
            partial.replace(path)
        return outputs


def _take_row(inputs: Any, row: int) -> Any:
    return map_tensors(lambda tensor: tensor[row : row + 1], inputs)


def _hash(inputs: Any) -> str:
    """Hash nested tensors by their structure, shapes, types and values."""
    layout = map_tensors(lambda tensor: f"{tuple(tensor.shape)} {tensor.dtype}", inputs)
    digest = hashlib.sha256(repr(layout).encode())
    for tensor in tensors_in(inputs):
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
