"""Reads and writes Darknet .weights files."""

import re
import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from runner import UserError, atomic_write, notice
from runner_detect.models.darknet import FLAT_WEIGHTS, Darknet
from runner_detect.models.darknet.cfg import format_cfg, read_cfg
from runner_detect.text_files import read_names

_VERSION = struct.Struct("<3I")
_MAX_FILE_SIZE = 2**32
#: The suffixes that Darknet adds to the .cfg's name when it saves weights.
_CHECKPOINT_SUFFIX = re.compile(r"_(best|last|final|ema|\d+)$")


class DarknetWeights:
    """Darknet's .weights format. It needs the .cfg of the same name, or --model_cfg."""

    extension = ".weights"

    def recognises(self, path: Path, start: bytes) -> bool:
        has_extension = re.search(r"\.(weights|backup|conv\.\d+)$", path.name, re.IGNORECASE)
        return bool(has_extension and len(start) >= 12 and max(_VERSION.unpack(start[:12])) < 1000)

    def read(self, path: Path) -> dict[str, Any]:
        size = path.stat().st_size
        if size > _MAX_FILE_SIZE:
            raise UserError(f"it is over the limit of {_MAX_FILE_SIZE // 2**30} GiB")
        major, minor = np.fromfile(path, "<u4", 2)
        # The version is followed by the count of images seen: 8 bytes since version 0.2, 4 before.
        header = _VERSION.size + (8 if 10 * major + minor >= 2 else 4)
        if size <= header or size % 4:
            raise UserError("the file is truncated")
        floats = torch.from_numpy(np.fromfile(path, "<f4", offset=header).astype("f4", copy=False))
        config = {"task": "detect", "model": "Darknet"}
        for stem in (_CHECKPOINT_SUFFIX.sub("", path.stem), path.stem):
            if (cfg := path.with_name(f"{stem}.cfg")).is_file():
                config["model_cfg"] = str(cfg)
        sources = {"task/detect": "runner_detect", "model/Darknet": "runner_detect"}
        return {"state_dict": {FLAT_WEIGHTS: floats}, "config": config, "sources": sources}

    def write(self, path: Path, model: nn.Module, known: Mapping[str, Any]) -> None:
        """Write a .weights file, and beside it the .cfg and .names files that match the model.

        The original .cfg may not fit, since the image size and the classes can differ from it.
        """
        if not isinstance(model, Darknet):
            raise UserError(f"{path}: only a model built from a .cfg has Darknet weights")
        cfg, names = path.with_suffix(".cfg"), path.with_suffix(".names")
        net, *layers = model.sections
        side = known["validation_image_size"] or known["image_size"]
        letterbox = int(known["resize"] == "letterbox")
        sizing = {"width": side, "height": side, "letter_box": letterbox}
        net = replace(net, options=net.options | {key: (str(n), 0) for key, n in sizing.items()})
        texts = {cfg: format_cfg([net, *layers])}
        if classes := known.get("classes"):
            texts[names] = "".join(f"{' '.join(name.split())}\n" for name in classes)
        for other, text in texts.items():
            if other.exists() and _normalised_text(other) != text:
                raise UserError(
                    f"{other} exists and does not match these weights; name another file"
                )
        with atomic_write(path) as file:
            file.write(_VERSION.pack(0, 2, 0) + bytes(8))
            file.write(model.flat_weights().numpy().astype("<f4").tobytes())
        for other, text in texts.items():
            if not other.exists():
                with atomic_write(other) as file:
                    file.write(text.encode("utf-8", "backslashreplace"))
                notice(f"Wrote {other}")


def _normalised_text(path: Path) -> str | None:
    """Return a .cfg or .names file as `write` would format it, or None if it is unreadable."""
    try:
        if path.suffix == ".names":
            return "".join(f"{name}\n" for name in read_names(path))
        return format_cfg(read_cfg(path))
    except UserError:
        return None
