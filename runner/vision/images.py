"""Reading and writing image files."""

import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.PngImagePlugin import PngInfo

from runner.compat import renamed
from runner.errors import UserError
from runner.storage.files import atomic_write

# Only these formats are allowed, since Pillow reads EPS by running Ghostscript.
_FORMATS = ("PNG", "JPEG", "PPM", "BMP", "TIFF", "WEBP", "GIF")
MAX_PIXELS = 80_000_000
_CHANNELS = (1, 3, 4)
_MAX_LABEL_LENGTH = 22


@contextmanager
def open_image(path: str | Path) -> Iterator[Image.Image]:
    """Open an image file with Pillow. A damaged file raises `UserError`, also while decoding."""
    too_large = UserError(f"{path}: the image is over the limit of {MAX_PIXELS:,} pixels")
    try:
        # Pillow warns of palette transparency, odd EXIF data and size; none changes the result.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise UserError(f"{path}: not an image ({', '.join(_FORMATS)}), or damaged") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        reason = getattr(error, "strerror", None) or f"the image is damaged ({error})"
        raise UserError(f"{path}: {reason[0].lower()}{reason[1:]}") from None


def read_image(path: Path) -> Image.Image:
    """Read an image file as 8-bit RGB, rotated as its EXIF orientation says."""
    with open_image(path) as image:
        if image.mode == "F":
            raise UserError(f"{path}: floating-point pixels have no fixed range; save 8 or 16 bits")
        return as_rgb(ImageOps.exif_transpose(image))


def as_rgb(given: Any) -> Image.Image:
    """Convert a Pillow image, or a uint8 array or tensor of H×W×3, 3×H×W or H×W, to Pillow RGB."""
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
            f"an image must be a Pillow image, or uint8 of H×W×3 or 3×H×W, not this {kind}; leave "
            "scaling and normalising to the task, or use --task generic"
        )
    if given.mode.startswith("I"):  # 16-bit grey, which convert() would clip
        given = Image.fromarray((np.asarray(given) / 257).round().clip(0, 255).astype(np.uint8))
    return given if given.mode == "RGB" else given.convert("RGB")


@renamed(picture="image")
def write_image(path: str | Path, image: np.ndarray, software: str = "") -> None:
    """Save an H×W×3 or H×W uint8 array as a PNG, or as a JPEG if the path's extension says so.

    A PNG names `software` as its maker, if that is given.
    """
    with atomic_write(Path(path)) as file:
        if Path(path).suffix.lower() in (".jpg", ".jpeg"):
            Image.fromarray(image).save(file, "JPEG", quality=95)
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
