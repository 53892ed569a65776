"""Converting images to RGB, writing them, and labels to draw on them."""

import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from runner.compat import renamed
from runner.errors import UserError
from runner.storage.files import atomic_write
from runner.vision.png import encode_rgb

_CHANNELS = (1, 3, 4)
_MAX_LABEL_LENGTH = 22


def as_rgb(given: Any) -> Image.Image:
    """Convert a Pillow image, or a uint8 array or tensor of H×W×3, 3×H×W or H×W, to Pillow RGB."""
    if isinstance(given, torch.Tensor) and given.dtype == torch.uint8:
        given = given.numpy()
    if isinstance(given, np.ndarray) and given.dtype == np.uint8:
        given = channels_last(given)
        if given.ndim == 2 or (given.ndim == 3 and given.shape[2] in _CHANNELS):
            given = Image.fromarray(given[..., 0] if given.shape[2:] == (1,) else given)
    if not isinstance(given, Image.Image):
        kind = f"{getattr(given, 'dtype', '')} {type(given).__name__}".strip()
        raise UserError(
            f"an image must be a Pillow image, or uint8 of H×W×3 or 3×H×W, not this {kind}; leave "
            "scaling and normalising to the task, or use --task generic"
        )
    if given.mode.startswith("I"):  # 16-bit grey, which convert() would clip
        given = Image.fromarray((np.asarray(given) / 257).round().clip(0, 255).astype(np.uint8))
    return given if given.mode == "RGB" else given.convert("RGB")


def channels_last(image: np.ndarray) -> np.ndarray:
    """Turn a C×H×W array into H×W×C, and leave any other as it is."""
    is_first = image.ndim == 3 and image.shape[2] not in _CHANNELS
    return image.transpose(1, 2, 0) if is_first else image


@renamed(picture="image")
def write_image(path: str | Path, image: np.ndarray, software: str = "") -> None:
    """Save an H×W×3 or H×W uint8 array as a PNG, or as a JPEG if the path's extension says so.

    A PNG names `software` as its maker, if that is given.
    """
    with atomic_write(Path(path)) as file:
        if Path(path).suffix.lower() in (".jpg", ".jpeg"):
            Image.fromarray(image).save(file, "JPEG", quality=95)
        elif image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size and not software:
            file.write(encode_rgb(image))
        else:
            info = PngInfo()
            if software:
                info.add_text("Software", software)
            Image.fromarray(image).save(file, "PNG", compress_level=3, pnginfo=info)


def ascii_label(name: str, number: int) -> str:
    """Make a short ASCII label of a class name for Pillow's font. Non-Latin names get `#number`."""
    plain = _without_accents(" ".join(name.split()))
    name = plain if plain.isascii() else f"#{number} {to_ascii(plain)}"
    return name if len(name) <= _MAX_LABEL_LENGTH else f"{name[: _MAX_LABEL_LENGTH - 3]}..."


def to_ascii(text: str) -> str:
    """Drop accents, and put a ? for any other letter that Pillow's font may lack."""
    return _without_accents(text).encode("ascii", "replace").decode()


def _without_accents(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text)
    return "".join(letter for letter in letters if not unicodedata.combining(letter))
