"""Pictures of any common kind, read as RGB from 0 to 255."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from runner import UserError, write_whole
from runner_flow.formats.deep_png import decode_deep_png

# Not all of Pillow's formats: it reads EPS by running Ghostscript.
_FORMATS = ("PNG", "JPEG", "PPM", "BMP", "TIFF", "WEBP", "GIF")
EXTENSIONS = ("png", "jpg", "jpeg", "ppm", "pgm", "bmp", "tif", "tiff", "webp", "gif")
MOST_PIXELS = 80_000_000
_PNG_BIT_DEPTH_OFFSET = 24


def frame_size(path: str | Path) -> tuple[int, int]:
    """Height and width as `read_frame` gives them, from the header alone."""
    with _opened(path) as image:
        # Pillow turns a TIFF itself, and would decode a whole PNG in search of EXIF data.
        has_exif = "exif" in image.info and image.format != "TIFF"
        on_its_side = has_exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.width, image.height) if on_its_side else (image.height, image.width)


def read_frame(path: str | Path) -> np.ndarray:
    """3×H×W float32, upright. Grey is repeated, alpha is dropped, 16 bits keep their precision."""
    with _opened(path) as image:
        if image.mode == "F":
            raise UserError(f"{path}: floating-point pixels have no fixed range; save 8 or 16 bits")
        if _is_deep_colour_png(image, path) and "exif" not in image.info:
            pixels = decode_deep_png(Path(path).read_bytes()) / np.float32(257)
        else:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I"):  # 16-bit grey, which convert() would clip
                pixels = np.stack([np.asarray(upright) / np.float32(257)] * 3, axis=-1)
            else:
                pixels = np.asarray(upright.convert("RGB"))
    return pixels.transpose(2, 0, 1).astype(np.float32, order="C")


def write_picture(path: str | Path, picture: np.ndarray) -> None:
    """Save an H×W×3 or H×W uint8 array as a PNG, or as a JPEG if the path's extension says so."""
    with write_whole(Path(path)) as file:
        if Path(path).suffix.lower() in (".jpg", ".jpeg"):
            Image.fromarray(picture).save(file, "JPEG", quality=95)
        else:
            Image.fromarray(picture).save(file, "PNG", compress_level=3)


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    too_large = UserError(f"{path}: it is over the limit of {MOST_PIXELS:,} pixels")
    try:
        # Pillow warns of palette transparency, odd EXIF data and size; none changes the result.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise UserError(f"{path}: not a picture ({', '.join(_FORMATS)}), or damaged") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        reason = getattr(error, "strerror", None) or f"the picture is damaged ({error})"
        raise UserError(f"{path}: {reason[0].lower()}{reason[1:]}") from None


def _is_deep_colour_png(image: Image.Image, path: str | Path) -> bool:
    if image.format != "PNG" or image.mode.startswith("I"):
        return False
    with Path(path).open("rb") as file:
        return file.read(_PNG_BIT_DEPTH_OFFSET + 1)[-1] == 16
