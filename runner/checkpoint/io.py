"""Checkpoint files: ours, flownet2-pytorch's, bare state dicts, safetensors, and plugins' own."""

import argparse
import json
import pickle
import re
import sys
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from runner.checkpoint.pickle_protocols import in_protocol_2
from runner.components.registry import components
from runner.errors import UserError, import_extra
from runner.storage.files import atomic_write

FORMAT = 1
# Each with its type, and that of its keys or items.
_OWN_PARTS: dict[str, tuple[Any, type]] = {
    "config": (dict, str),
    "fallbacks": (list, str),
    "sources": (dict, str),
    "facts": (dict, str),
    "files": (dict, str),
    "history": (list, dict),
    "scores": (dict, str),
    "training": (dict, str),
}
_ZIP_MAGIC = b"PK\x03\x04"
_PICKLE_MAGIC = b"\x80"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint in memory. Only runner's own have the parts after `best`.

    Args:
        flag: The flag that named it.
        best: Its `best_<metric>` entries, by metric.
        config: The settings that were in force; in a run with stages, those of its stage.
        fallbacks: The dataset slots in `config` that the user did not fill.
        sources: The plugin of each component that the run named, by "kind/name".
        facts: What the data told the task, such as its classes.
        files: By flag, the contents of those that define the model.
        history: The data that the weights were trained on, oldest first.
        scores: What result.json held.
        training: All else that it takes to go on.
    """

    flag: str
    path: Path
    weights: dict[str, Any]
    epoch: int = 0
    best: dict[str, float] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    fallbacks: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    scores: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Any] = field(default_factory=dict)

    @property
    def is_resumed(self) -> bool:
        """Whether more than the weights is to be taken from it."""
        return self.flag == "resume" and bool(self.training)

    @property
    def latest_epoch(self) -> int:
        """The last epoch that was trained, if only in part. `epoch` counts whole ones."""
        return self.epoch + bool(self.progress.get("position"))

    @property
    def progress(self) -> Mapping[str, Any]:
        stored = self.training.get("progress")
        return stored if isinstance(stored, Mapping) else {}

    def __str__(self) -> str:
        return _named(self.flag, self.path)


def write_checkpoint(path: Path, contents: Mapping[str, Any]) -> None:
    with atomic_write(path, durable=True) as file:
        torch.save(dict(contents), file)


def read_checkpoint(path: Path, flag: str) -> Checkpoint:
    try:
        return as_checkpoint(_load(path), path, flag)
    except UserError as error:
        raise UserError(f"{_named(flag, path)}: {error}") from None


def as_checkpoint(contents: Any, path: Path, flag: str) -> Checkpoint:
    if not isinstance(contents, Mapping):
        raise UserError(f"it holds a {type(contents).__name__}, not weights by name")
    own = _own_parts(contents)
    epoch = contents.get("epoch")
    best = {
        str(key).removeprefix("best_"): float(value)
        for key, value in contents.items()
        if str(key).startswith("best_") and isinstance(value, int | float | np.floating)
    }
    epoch = int(epoch) if isinstance(epoch, int | np.integer) else 0
    return Checkpoint(flag, path, _weights_in(contents), epoch, best, **own)


def _named(flag: str, path: Path) -> str:
    return f"--{flag} {path}" if flag else str(path)


def _load(path: Path) -> Any:
    try:
        if path.exists() and not path.is_file():
            raise UserError("it is not a file")
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise UserError(str(error.strerror).lower()) from None
    if is_safetensors(start):
        return read_safetensors(path)
    if not start.startswith((_ZIP_MAGIC, _PICKLE_MAGIC)):
        return _of_a_plugin(path, start)
    try:
        return _load_pickled(path, is_zip=start.startswith(_ZIP_MAGIC))
    except UserError:
        raise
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


def _load_pickled(path: Path, is_zip: bool) -> Any:
    if is_zip:
        _verify_checksums(path)
    copy = in_protocol_2(path, is_zip)
    # Mapped, the optimizer's state takes no memory unless training needs it. But Windows cannot
    # replace a mapped file, as a resumed run's next save does.
    mmap = is_zip and copy is None and sys.platform != "win32"
    with torch.serialization.safe_globals(_plain_data()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # latin1 is how NumPy reads the bytes that Python 2 pickled.
        return torch.load(copy or path, "cpu", weights_only=True, mmap=mmap, encoding="latin1")


def _verify_checksums(path: Path) -> None:
    """torch writes a CRC for each tensor, but does not compare it when it loads one."""
    with zipfile.ZipFile(path) as archive:
        if not any(entry.CRC for entry in archive.infolist()):
            return  # saved after torch.serialization.set_crc32_options(False)
        if damaged := archive.testzip():
            raise UserError(
                f"the file is damaged: {damaged!r:.100} does not match its checksum; copy it "
                "again, or use another checkpoint"
            )


def weight_formats() -> list[Any]:
    """The plugins', the latest first."""
    return [component.factory() for component in reversed(components("format"))]


def _of_a_plugin(path: Path, start: bytes) -> dict[str, Any]:
    for each in weight_formats():
        if each.recognises(path, start):
            return {"runner_format": FORMAT, "history": [{"weights": path.name}], **each.read(path)}
    raise UserError(_what_it_is_instead(start))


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


def _plain_data() -> list[Any]:
    """Classes that only hold values, such as the arguments that training scripts save."""
    paths = [
        (cls, f"{module}.{name}")
        for module in ("pathlib", "pathlib._local")  # the second is Python 3.13's
        for cls in (PurePosixPath, PureWindowsPath)
        for name in (cls.__name__, cls.__name__.removeprefix("Pure"))
    ]
    return [argparse.Namespace, SimpleNamespace, *paths, *_numpy_scalars()]


def _numpy_scalars() -> list[Any]:
    """What unpickling a NumPy number needs, under NumPy 1's names and NumPy 2's."""
    rebuild = np.float64(0).__reduce__()[0]
    names = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
    dtypes = ("float16", "float32", "float64", "int32", "int64", "bool")
    return [*((rebuild, name) for name in names), np.dtype, *(type(np.dtype(d)) for d in dtypes)]


def _own_parts(contents: Mapping[str, Any]) -> dict[str, Any]:
    if "runner_format" not in contents:
        return {}
    version = contents["runner_format"]
    if not isinstance(version, int) or version > FORMAT:
        raise UserError(f"its format ({version}) is newer than this runner's ({FORMAT}); upgrade")
    # Any may be absent: people strip the training state from a checkpoint to share it.
    parts = {name: contents[name] for name in _OWN_PARTS if name in contents}
    for name, part in parts.items():
        container, item = _OWN_PARTS[name]
        if not isinstance(part, container) or not all(isinstance(each, item) for each in part):
            raise UserError(f"its stored {name} is damaged")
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
    with atomic_write(path) as file:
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
