"""Checkpoint files: ours, flownet2-pytorch's, and bare state dicts."""

import pickle
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.errors import UserError
from runner.files import write_whole

FORMAT = 1
_ZIP_MAGIC = b"PK\x03\x04"
_PICKLE_MAGIC = b"\x80"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint in memory. Only runner's own have `config`, `fallbacks` and `training`."""

    flag: str
    path: Path
    weights: dict[str, torch.Tensor]
    epoch: int
    config: dict[str, Any]
    fallbacks: list[str]
    training: dict[str, Any]

    @property
    def is_resumed(self) -> bool:
        """Whether more than the weights is to be taken from it."""
        return self.flag == "resume" and bool(self.training)

    def __str__(self) -> str:
        return f"--{self.flag} {self.path}"


def write_checkpoint(path: Path, contents: Mapping[str, Any]) -> None:
    with write_whole(path, durable=True) as file:
        torch.save({"runner_format": FORMAT, **contents}, file)


def read_checkpoint(path: Path, flag: str) -> Checkpoint:
    try:
        contents = _load(path)
        if not isinstance(contents, Mapping):
            raise UserError(f"it holds a {type(contents).__name__}, not weights by name")
        own = _own_parts(contents)
        epoch = contents.get("epoch")
        epoch = int(epoch) if isinstance(epoch, int | np.integer) else 0
        return Checkpoint(flag, path, _weights_in(contents), epoch, *own)
    except UserError as error:
        raise UserError(f"--{flag} {path}: {error}") from None


def load_weights(model: nn.Module, checkpoint: Checkpoint, model_name: str) -> None:
    """Load every tensor, or say how the checkpoint differs from the model."""
    wanted, given = model.state_dict(), checkpoint.weights
    # BatchNorm got this counter after the published checkpoints were made.
    missing = [key for key in wanted if key not in given and "num_batches_tracked" not in key]
    unknown = [key for key in given if key not in wanted]
    misshapen = [
        f"{key}: {tuple(given[key].shape)} for {tuple(wanted[key].shape)}"
        for key in wanted
        if isinstance(given.get(key), torch.Tensor) and given[key].shape != wanted[key].shape
    ]
    faults = {"missing": missing, "unknown": unknown, "of another shape": misshapen}
    differences = [f"{len(keys)} {fault} ({keys[0]})" for fault, keys in faults.items() if keys]
    if differences:
        raise UserError(
            f"{checkpoint}: these weights do not fit {model_name}; tensors: "
            + ", ".join(differences)
        )
    model.load_state_dict(given)


def _load(path: Path) -> Any:
    try:
        if path.exists() and not path.is_file():
            raise UserError("it is not a file")
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise UserError(str(error.strerror).lower()) from None
    if not start.startswith((_ZIP_MAGIC, _PICKLE_MAGIC)):
        raise UserError(_what_it_is_instead(start))
    try:
        with torch.serialization.safe_globals(_numpy_scalars()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Mapped, the optimizer's state is never read unless training needs it.
            # latin1 is how NumPy reads the bytes that Python 2 pickled.
            is_zip = start.startswith(_ZIP_MAGIC)
            return torch.load(path, "cpu", weights_only=True, mmap=is_zip, encoding="latin1")
    except MemoryError:
        raise UserError("it claims more data than fits in memory") from None
    except Exception as error:  # damaged bytes raise nearly anything
        refused = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and refused:
            raise UserError(
                f"it holds a Python object ({refused[1]}), and loading that could run code; "
                "save the model's state_dict() instead"
            ) from None
        raise UserError("the file is truncated or damaged, or is no PyTorch checkpoint") from None


def _what_it_is_instead(start: bytes) -> str:
    if not start:
        return "the file is empty"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        return "this is a web page, not a checkpoint; the download probably failed"
    if start.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not a checkpoint; run `git lfs pull`"
    if start.startswith(b"\x1f\x8b"):
        return "this is a gzip archive; unpack it first"
    return "this is not a PyTorch checkpoint"


def _numpy_scalars() -> list[Any]:
    """What unpickling a NumPy number needs, under NumPy 1's names and NumPy 2's."""
    rebuild = np.float64(0).__reduce__()[0]
    names = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
    dtypes = ("float16", "float32", "float64", "int32", "int64", "bool")
    return [*((rebuild, name) for name in names), np.dtype, *(type(np.dtype(d)) for d in dtypes)]


def _own_parts(contents: Mapping[str, Any]) -> tuple[dict[str, Any], list[str], dict[str, Any]]:
    if "runner_format" not in contents:
        return {}, [], {}
    version = contents["runner_format"]
    if not isinstance(version, int) or version > FORMAT:
        raise UserError(f"its format ({version}) is newer than this runner's ({FORMAT}); upgrade")
    # People strip the training state from a checkpoint to share it.
    parts = contents.get("config", {}), contents.get("fallbacks", []), contents.get("training", {})
    well_formed = all(map(isinstance, parts, (dict, list, dict)))
    if not well_formed or not all(isinstance(flag, str) for flag in parts[0]):
        raise UserError("its stored settings are damaged")
    return parts


def _weights_in(contents: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    nested = (contents.get(key) for key in ("state_dict", "model"))
    weights = next((part for part in nested if isinstance(part, Mapping)), contents)
    tensors = [isinstance(value, torch.Tensor) for value in weights.values()]
    if not any(tensors) or not all(isinstance(key, str) for key in weights):
        raise UserError("it holds no weights, under `state_dict`, `model` or at its top level")
    for wrapper in ("_orig_mod.", "module.", "_orig_mod."):  # compile and DataParallel, any order
        if all(key.startswith(wrapper) for key in weights):
            weights = {key.removeprefix(wrapper): value for key, value in weights.items()}
    return dict(weights)
