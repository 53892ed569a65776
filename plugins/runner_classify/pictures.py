"""Any picture as upright 8-bit RGB."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from runner import UserError, open_picture

EXTENSIONS = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".ppm",
    ".pgm",
    ".bmp",
    ".tif",
    ".tiff",
    ".webp",
    ".gif",
)
_MOST_CHECKED = 20_000
_CHANNELS = (1, 3, 4)


def read_picture(path: Path) -> Image.Image:
    with open_picture(path) as image:
        if image.mode == "F":
            raise UserError(f"{path}: floating-point pixels have no fixed range; save 8 or 16 bits")
        return as_rgb(ImageOps.exif_transpose(image))


def read_all(dataset: Any) -> str:
    """For `runner check`: all damaged pictures at once, where a run would stop at the first."""
    count, faults = min(len(dataset), _MOST_CHECKED), []
    for index in range(count):
        try:
            dataset[index]
        except UserError as error:
            faults.append(str(error))
    if faults:
        raise UserError(f"{len(faults):,} of {count:,} cannot be read. {'. '.join(faults[:20])}")
    return (
        f"all {count:,} can be read"
        if count == len(dataset)
        else f"the first {count:,} can be read"
    )


def as_rgb(given: Any) -> Image.Image:
    """From a Pillow image, or bytes of H×W×3, 3×H×W or H×W."""
    if isinstance(given, torch.Tensor) and given.dtype == torch.uint8:
        given = given.numpy()
    if isinstance(given, np.ndarray) and given.dtype == np.uint8:
        if given.ndim == 3 and given.shape[2] not in _CHANNELS:
            given = given.transpose(1, 2, 0)
        if given.ndim == 2 or (given.ndim == 3 and given.shape[2] in _CHANNELS):
            given = Image.fromarray(given[..., 0] if given.shape[2:] == (1,) else given)
    if not isinstance(given, Image.Image):
        kind = f"{getattr(given, 'dtype', '')} {type(given).__name__}".strip()
        raise UserError(
            f"a picture is a Pillow image, or uint8 of H×W×3 or 3×H×W, not this {kind}; leave "
            "scaling and normalising to the task, or use --task generic"
        )
    if given.mode.startswith("I"):  # 16-bit grey, which convert() would clip
        given = Image.fromarray((np.asarray(given) / 257).round().clip(0, 255).astype(np.uint8))
    return given if given.mode == "RGB" else given.convert("RGB")
