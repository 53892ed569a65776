"""Darknet's .weights files."""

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
from runner_detect.models.darknet import FLOATS, Darknet
from runner_detect.models.darknet.cfg import format_cfg, read_cfg
from runner_detect.text_files import read_names

_VERSION = struct.Struct("<3I")
_MAX_FILE_SIZE = 2**32
#: What Darknet appends to the .cfg's name as it trains.
_STAGE_OF_TRAINING = re.compile(r"_(best|last|final|ema|\d+)$")


class DarknetWeights:
    """Darknet's .weights, for the .cfg of the same name or the one that --model_cfg names."""

    extension = ".weights"

    def recognises(self, path: Path, start: bytes) -> bool:
        is_named = re.search(r"\.(weights|backup|conv\.\d+)$", path.name, re.IGNORECASE)
        return bool(is_named and len(start) >= 12 and max(_VERSION.unpack(start[:12])) < 1000)

    def read(self, path: Path) -> dict[str, Any]:
        size = path.stat().st_size
        if size > _MAX_FILE_SIZE:
            raise UserError(f"it is over the limit of {_MAX_FILE_SIZE // 2**30} GiB")
        major, minor = np.fromfile(path, "<u4", 2)
        header = _VERSION.size + (8 if 10 * major + minor >= 2 else 4)  # with the pictures seen
        if size <= header or size % 4:
            raise UserError("the file is cut short")
        floats = torch.from_numpy(np.fromfile(path, "<f4", offset=header).astype("f4", copy=False))
        config = {"task": "detect", "model": "Darknet"}
        for stem in (_STAGE_OF_TRAINING.sub("", path.stem), path.stem):
            if (cfg := path.with_name(f"{stem}.cfg")).is_file():
                config["model_cfg"] = str(cfg)
        sources = {"task/detect": "runner_detect", "model/Darknet": "runner_detect"}
        return {"state_dict": {FLOATS: floats}, "config": config, "sources": sources}

    def write(self, path: Path, model: nn.Module, known: Mapping[str, Any]) -> None:
        """With the .cfg and the .names that go with it, since size and classes may have changed."""
        if not isinstance(model, Darknet):
            raise UserError(f"{path}: only a model that a .cfg describes has Darknet weights")
        cfg, names = path.with_suffix(".cfg"), path.with_suffix(".names")
        net, *layers = model.sections
        side = known["validation_image_size"] or known["image_size"]
        view = {"width": side, "height": side, "letter_box": int(known["resize"] == "letterbox")}
        net = replace(net, options=net.options | {key: (str(n), 0) for key, n in view.items()})
        texts = {cfg: format_cfg([net, *layers])}
        if classes := known.get("classes"):
            texts[names] = "".join(f"{' '.join(name.split())}\n" for name in classes)
        for other, text in texts.items():
            if other.exists() and _meaning_of(other) != text:
                raise UserError(
                    f"{other} is there and does not go with these weights; name another file"
                )
        with atomic_write(path) as file:
            file.write(
                _VERSION.pack(0, 2, 0) + bytes(8) + model.floats().numpy().astype("<f4").tobytes()
            )
        for other, text in texts.items():
            if not other.exists():
                with atomic_write(other) as file:
                    file.write(text.encode("utf-8", "backslashreplace"))
                notice(f"Wrote {other}")


def _meaning_of(path: Path) -> str | None:
    """The file as we would have written it."""
    try:
        if path.suffix == ".names":
            return "".join(f"{name}\n" for name in read_names(path))
        return format_cfg(read_cfg(path))
    except UserError:
        return None
