"""A cache of a teacher's outputs on disk."""

import hashlib
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from runner import Batch, Teacher, UserError, map_tensors, notice, tensors_in, warn, writing_to

_WATCHED_SAMPLES = 1000


class OutputCache:
    """Runs a teacher on the samples that it has not seen, and reads the others from a folder.

    Each sample has an .npz file, named by a hash of its input and of the teacher's weights and
    flags. So any runs and processes can share the folder. The teacher's code is not in the hash.
    """

    def __init__(self, folder: Path, teacher: Teacher) -> None:
        self._folder, self._teacher = folder / teacher.fingerprint[:16], teacher
        #: The file of each of the first training samples, to notice when a sample changes.
        self._paths: dict[int, Path] = {}

    def outputs(self, batch: Batch, is_training: bool) -> dict[str, Tensor]:
        """Return `Teacher.outputs` for a batch."""
        inputs, rows = self._teacher.inputs(batch), []
        # One at a time, since the rounding must not depend on which samples were cached.
        for row, index in enumerate(batch.indices):
            sample = _take_row(inputs, row, len(batch))
            path = self._folder / f"{_hash(sample)}.npz"
            is_watched = is_training and index < _WATCHED_SAMPLES
            if is_watched and self._paths.setdefault(index, path) != path:
                warn(
                    "--strategy_cache grows with every epoch, since the teacher sees augmented "
                    "inputs; it helps only if they repeat"
                )
            rows.append(self._sample_outputs(sample, path))
        device = tensors_in(inputs)[0].device
        return {name: torch.cat([row[name] for row in rows]).to(device) for name in rows[0]}

    def announce(self, example: Batch) -> None:
        """Tell the user where the files are, and how large that of a batch of one sample is."""
        size = sum(tensor.nbytes for tensor in self.outputs(example, is_training=False).values())
        amount = f"{size / 1e6:.1f} MB" if size > 1e5 else "under 0.1 MB"
        notice(f"The teacher's outputs are kept in {self._folder}, with {amount} for each sample")

    def _sample_outputs(self, inputs: Any, path: Path) -> dict[str, Tensor]:
        """Read a sample's outputs from its file, or compute and write them. They are on the CPU."""
        if path.exists():
            try:
                with np.load(path, allow_pickle=False) as stored:
                    return {name: torch.from_numpy(stored[name]) for name in stored.files}
            except Exception:  # NumPy and zipfile raise many kinds of error for a damaged file.
                warn(f"{self._folder} has damaged files, whose outputs are computed again")
        outputs = {name: tensor.cpu() for name, tensor in self._teacher.outputs(inputs).items()}
        arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in outputs.items()}
        # Another process may be writing the same file, so the partial one has a name of its own.
        partial = path.with_name(f".{uuid4().hex}.partial.npz")
        with writing_to(path):
            self._folder.mkdir(parents=True, exist_ok=True)
            np.savez(partial, **arrays)
            partial.replace(path)
        return outputs


def _take_row(inputs: Any, row: int, batch_size: int) -> Any:
    """Cut a batch of one sample out of nested tensors and lists of text."""
    if isinstance(inputs, dict):
        return type(inputs)({key: _take_row(v, row, batch_size) for key, v in inputs.items()})
    if type(inputs) in (list, tuple) and not all(isinstance(each, str) for each in inputs):
        return type(inputs)(_take_row(each, row, batch_size) for each in inputs)
    is_sliceable = type(inputs) in (list, tuple) or (torch.is_tensor(inputs) and inputs.ndim)
    if not (is_sliceable and len(inputs) == batch_size):
        raise UserError("it needs inputs that have one row for each sample", parameter="cache")
    return inputs[row : row + 1]


def _hash(inputs: Any) -> str:
    """Hash nested tensors by their structure, shapes, types and values."""
    layout = map_tensors(lambda tensor: f"{tuple(tensor.shape)} {tensor.dtype}", inputs)
    digest = hashlib.sha256(repr(layout).encode())
    for tensor in tensors_in(inputs):
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
