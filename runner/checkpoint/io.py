"""Reading and writing checkpoint files.

Besides its own checkpoints, runner reads flownet2-pytorch's, bare state dicts, safetensors and ONNX
files, and the formats that plugins register. Reading never runs code from the file.
"""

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
from typing import Any, TypedDict

import numpy as np
import torch

from runner.checkpoint.onnx_file import read_onnx
from runner.checkpoint.pickle_protocols import convert_to_protocol_2
from runner.components.registry import components
from runner.errors import UserError, error_context, import_extra
from runner.storage.files import atomic_write

FORMAT = 1
#: The keys of our own checkpoints, each with its type and the type of its keys or items.
_OWN_KEYS: dict[str, tuple[Any, type]] = {
    "config": (dict, str),
    "fallbacks": (list, str),
    "sources": (dict, str),
    "facts": (dict, str),
    "files": (dict, str),
    "history": (list, dict),
    "scores": (dict, str),
    "training": (dict, str),
}
_SAFETENSORS_KEY = "runner"
_ZIP_MAGIC = b"PK\x03\x04"
_PICKLE_MAGIC = b"\x80"
#: The tag of a model's first field, its IR version.
_ONNX_MAGIC = b"\x08"


class TrainingEntry(TypedDict, total=False):
    """A checkpoint's `training` entry: what an exact resume needs besides the weights."""

    config: dict[str, Any]  # the whole run's, with its stages
    fallbacks: list[str]
    progress: dict[str, Any]  # the TrainerState
    samples_per_step: int
    data_fingerprint: list[float]
    unpublished: dict[str, Any]  # the raw weights, where `state_dict` has averaged or masked ones
    updater: dict[str, Any]  # optimizers, schedulers and the loss scale
    loss: dict[str, Any]
    callbacks: dict[str, Any]  # by slot, the strategy included
    companions: dict[str, Any]  # the strategy's auxiliary models
    stage_score: str | None
    state_family: str | None
    random: list[dict[str, Any]]  # each process's RNG state, and its position in a stream


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint in memory. Only runner's own files set the fields from `config` to `files`.

    Args:
        flag: The flag that named it, such as "resume" or "teacher_weights".
        epoch: The last complete epoch.
        best: Its `best_<metric>` entries, by metric.
        config: The run's settings; in a run with stages, those of the current stage.
        fallbacks: The dataset slots in `config` that the user did not fill.
        sources: The plugin of each component that the run named, by "kind/name".
        history: The data that the weights were trained on, oldest first.
        scores: The contents of result.json.
        facts: Dataset metadata, such as the classes.
        files: The contents of the files that define the model, by flag.
        hyper_parameters: That entry of a Lightning checkpoint.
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
    training: TrainingEntry = field(default_factory=TrainingEntry)
    facts: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Any] = field(default_factory=dict)
    hyper_parameters: dict[str, Any] = field(default_factory=dict)

    @property
    def is_resumed(self) -> bool:
        """Whether the run restores this checkpoint's training state, and not only its weights."""
        return self.flag == "resume" and bool(self.training)

    @property
    def latest_epoch(self) -> int:
        """The last epoch that was trained, even if only in part."""
        return self.epoch + bool(self.progress.get("position"))

    @property
    def step(self) -> int:
        """The number of training steps behind the weights, or 0 if that is not stored."""
        step = self.progress.get("step")
        return step if type(step) is int and step > 0 else 0

    @property
    def progress(self) -> Mapping[str, Any]:
        stored = self.training.get("progress")
        return stored if isinstance(stored, Mapping) else {}

    def __str__(self) -> str:
        return _describe(self.flag, self.path)


def write_checkpoint(checkpoint: Checkpoint) -> None:
    """Save a checkpoint at its `path`, with top-level keys that flownet2-pytorch can read too."""
    contents = {
        "runner_format": FORMAT,
        "arch": checkpoint.config["model"],
        "epoch": checkpoint.epoch,
        "state_dict": checkpoint.weights,
        **{f"best_{metric}": score for metric, score in checkpoint.best.items()},
        **{key: getattr(checkpoint, key) for key in _OWN_KEYS},
    }
    with atomic_write(checkpoint.path, durable=True) as file:
        torch.save(contents, file)


def write_safetensors(checkpoint: Checkpoint) -> None:
    """Save a checkpoint's weights as safetensors, with the model's config as JSON metadata."""
    library = import_extra("safetensors.torch", "export")
    tensors = {}
    for name, weight in checkpoint.weights.items():
        if not isinstance(weight, torch.Tensor):
            raise UserError(f"safetensors holds only tensors, and the model's {name} is none")
        # A copy, since the format refuses two names for one tensor.
        tensors[name] = weight.clone(memory_format=torch.contiguous_format)
    keys = ("config", "sources", "facts", "files", "history")
    metadata = {"runner_format": FORMAT, **{key: getattr(checkpoint, key) for key in keys}}
    with atomic_write(checkpoint.path) as file:
        file.write(library.save(tensors, {"format": "pt", _SAFETENSORS_KEY: json.dumps(metadata)}))


def read_checkpoint(path: Path, flag: str) -> Checkpoint:
    """Read a checkpoint of any supported format. Error messages start with `flag`, if not empty."""
    with error_context(_describe(flag, path)):
        contents = _load(path)
        if not isinstance(contents, Mapping):
            raise UserError(f"it holds a {type(contents).__name__}, not weights by name")
        own = _own_entries(contents)
        weights = _weights_in(contents)
    epoch = contents.get("epoch")
    best = {
        str(key).removeprefix("best_"): float(value)
        for key, value in contents.items()
        if str(key).startswith("best_") and isinstance(value, int | float | np.floating)
    }
    epoch = int(epoch) if isinstance(epoch, int | np.integer) else 0
    if isinstance(contents.get("hyper_parameters"), Mapping):
        own["hyper_parameters"] = dict(contents["hyper_parameters"])
    return Checkpoint(flag, path, weights, epoch, best, **own)


def weight_formats() -> list[Any]:
    """Return an instance of each weight file format that plugins registered, the latest first."""
    return [component.factory() for component in reversed(components("format"))]


def _describe(flag: str, path: Path) -> str:
    return f"--{flag} {path}" if flag else str(path)


def _load(path: Path) -> Any:
    """Load a checkpoint file's raw contents. Its first bytes decide which loader is used."""
    try:
        if path.exists() and not path.is_file():
            raise UserError("it is not a file")
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise UserError(str(error.strerror).lower()) from None
    if start[4:9] == b"\0\0\0\0{":  # the length of a JSON header in eight bytes, then the header
        return _load_safetensors(path)
    if start.startswith((_ZIP_MAGIC, _PICKLE_MAGIC)):
        return _load_pickled(path, is_zip=start.startswith(_ZIP_MAGIC))
    for each in weight_formats():
        if each.recognises(path, start):
            return {"runner_format": FORMAT, "history": [{"weights": path.name}], **each.read(path)}
    if path.suffix.lower() == ".onnx" and start.startswith(_ONNX_MAGIC):
        return read_onnx(path)
    raise UserError(_explain_unknown_file(start))


def _load_safetensors(path: Path) -> dict[str, Any]:
    library = import_extra("safetensors", "export")
    try:
        with library.safe_open(path, "pt") as file:
            names = file.keys()
            metadata = json.loads((file.metadata() or {}).get(_SAFETENSORS_KEY, "{}"))
            return {**metadata, "state_dict": {name: file.get_tensor(name) for name in names}}
    except (library.SafetensorError, ValueError, TypeError, RecursionError):
        raise UserError("the safetensors file is truncated or damaged") from None


def _load_pickled(path: Path, is_zip: bool) -> Any:
    try:
        if is_zip:
            _verify_checksums(path)
        copy = convert_to_protocol_2(path, is_zip)
        # With mmap, the optimizer's state takes no memory unless training needs it. But Windows
        # cannot replace a mapped file, as a resumed run's next save does.
        mmap = is_zip and copy is None and sys.platform != "win32"
        with torch.serialization.safe_globals(_safe_types()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # latin1 is how NumPy reads the bytes that Python 2 pickled.
            return torch.load(copy or path, "cpu", weights_only=True, mmap=mmap, encoding="latin1")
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


def _verify_checksums(path: Path) -> None:
    """Check the CRC of each tensor, which torch writes but does not check when it loads."""
    with zipfile.ZipFile(path) as archive:
        if not any(entry.CRC for entry in archive.infolist()):
            return  # saved after torch.serialization.set_crc32_options(False)
        if damaged := archive.testzip():
            raise UserError(
                f"the file is damaged: {damaged!r:.100} does not match its checksum; copy it "
                "again, or use another checkpoint"
            )


def _explain_unknown_file(start: bytes) -> str:
    if not start:
        return "the file is empty"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        return "this is a web page, not a checkpoint; the download probably failed"
    if start.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not a checkpoint; run `git lfs pull`"
    if start.startswith(b"\x1f\x8b"):
        return "this is a gzip archive; unpack it first"
    return "this is not a PyTorch checkpoint"


def _safe_types() -> list[Any]:
    """List the extra types that are safe to unpickle: namespaces, paths and NumPy numbers."""
    allowed: list[Any] = [argparse.Namespace, SimpleNamespace, np.dtype]
    for module in ("pathlib", "pathlib._local"):  # the second is Python 3.13's
        for cls in (PurePosixPath, PureWindowsPath):
            for name in (cls.__name__, cls.__name__.removeprefix("Pure")):
                allowed.append((cls, f"{module}.{name}"))
    for module in ("numpy.core", "numpy._core"):  # NumPy 1 and NumPy 2
        allowed.append((np.float64(0).__reduce__()[0], f"{module}.multiarray.scalar"))
    dtypes = ("float16", "float32", "float64", "int32", "int64", "bool")
    return allowed + [type(np.dtype(name)) for name in dtypes]


def _own_entries(contents: Mapping[str, Any]) -> dict[str, Any]:
    if "runner_format" not in contents:
        return {}
    version = contents["runner_format"]
    if not isinstance(version, int) or version > FORMAT:
        raise UserError(f"its format ({version}) is newer than this runner's ({FORMAT}); upgrade")
    # Any may be absent: people strip the training state from a checkpoint to share it.
    entries = {key: contents[key] for key in _OWN_KEYS if key in contents}
    for key, entry in entries.items():
        container, item = _OWN_KEYS[key]
        if not isinstance(entry, container) or not all(isinstance(each, item) for each in entry):
            raise UserError(f"its stored {key} is damaged")
    return entries


def _weights_in(contents: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    nested = (contents.get(key) for key in ("state_dict", "model"))
    weights = next((part for part in nested if isinstance(part, Mapping)), contents)
    has_tensors = any(isinstance(value, torch.Tensor) for value in weights.values())
    if not has_tensors or not all(isinstance(key, str) for key in weights):
        raise UserError("it holds no weights, under `state_dict`, `model` or at its top level")
    for wrapper in ("_orig_mod.", "module.", "_orig_mod."):  # compile and DataParallel, any order
        if all(key.startswith(wrapper) for key in weights):
            weights = {key.removeprefix(wrapper): value for key, value in weights.items()}
    return dict(weights)
