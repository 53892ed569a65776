"""Small files that a model is built from. Checkpoints carry them, so that they stand alone."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from runner.checkpoint.io import Checkpoint
from runner.config.config import Config
from runner.errors import UserError
from runner.storage.files import atomic_write

#: It maps each byte to a letter, so any file survives as text in JSON.
_BYTES_AS_TEXT = "latin-1"


def defining_files(config: Config) -> dict[str, str]:
    """By flag, for the parameters that the model lists as its `defining_files`."""
    flags = [f"model_{name}" for name in getattr(config.factories["model"], "defining_files", ())]
    return {f: Path(config[f]).read_bytes().decode(_BYTES_AS_TEXT) for f in flags if config[f]}


def with_own_files(checkpoint: Checkpoint) -> Checkpoint:
    """With paths to copies, in place of those whose files have gone or changed."""
    try:
        paths = {
            flag: _holding(checkpoint.config[flag], text.encode(_BYTES_AS_TEXT))
            for flag, text in checkpoint.files.items()
            if flag.startswith("model_")
        }
    except (KeyError, AttributeError, TypeError, ValueError):
        raise UserError(f"{checkpoint}: its stored files are damaged") from None
    training = dict(checkpoint.training)
    if paths and "config" in training:
        training["config"] = training["config"] | paths
    return replace(checkpoint, config=checkpoint.config | paths, training=training)


def _holding(stored: Any, contents: bytes) -> str:
    digest = hashlib.sha256(contents).hexdigest()[:32]
    copy = Path(torch.hub.get_dir(), "runner", digest + Path(stored).suffix[:16])
    for path in (Path(stored), copy):
        is_alike = (
            os.access(path, os.R_OK) and path.is_file() and path.stat().st_size == len(contents)
        )
        if is_alike and path.read_bytes() == contents:
            return str(path.absolute())
    with atomic_write(copy) as file:
        file.write(contents)
    return str(copy)
