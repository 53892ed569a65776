"""Storing the files that define a model, such as a Darknet cfg, inside its checkpoints."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from runner.checkpoint.io import Checkpoint
from runner.config.config import Config
from runner.errors import UserError
from runner.hooks import ModelHooks, hooks_of
from runner.storage.files import atomic_write

#: This encoding maps each byte to one character, so any file can be stored as text in JSON.
_BYTES_AS_TEXT = "latin-1"


def read_model_files(config: Config) -> dict[str, str]:
    """Read the files that the model's `defining_files` hook names, as text by flag."""
    flags = [f"model_{n}" for n in hooks_of(config.factories["model"], ModelHooks).defining_files]
    return {
        f: Path(config[f]).read_bytes().decode(_BYTES_AS_TEXT)
        for f in flags
        if f in config.settings and config[f]
    }


def restore_model_files(checkpoint: Checkpoint) -> Checkpoint:
    """Restore model files, such as a Darknet cfg, from the checkpoint if changed or missing."""
    # The copies go to the cache, and the returned checkpoint's config points to them.
    try:
        paths = {
            flag: _path_with_contents(checkpoint.config[flag], text.encode(_BYTES_AS_TEXT))
            for flag, text in checkpoint.files.items()
            if flag.startswith("model_")
        }
    except (KeyError, AttributeError, TypeError, ValueError):
        raise UserError(f"{checkpoint}: its stored files are damaged") from None
    training = checkpoint.training.copy()
    if paths and "config" in training:
        training["config"] = training["config"] | paths
    return replace(checkpoint, config=checkpoint.config | paths, training=training)


def _path_with_contents(stored: Any, contents: bytes) -> str:
    digest = hashlib.sha256(contents).hexdigest()[:32]
    copy = Path(torch.hub.get_dir(), "runner", digest + Path(stored).suffix[:16])
    for path in (Path(stored), copy):
        is_readable = os.access(path, os.R_OK) and path.is_file()
        if is_readable and path.stat().st_size == len(contents) and path.read_bytes() == contents:
            return str(path.absolute())
    with atomic_write(copy) as file:
        file.write(contents)
    return str(copy)
