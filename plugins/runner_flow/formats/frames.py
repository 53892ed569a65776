"""Read images in any common format as RGB frames from 0 to 255."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from runner import UserError, open_image
from runner import write_image as write_image
from runner_flow.formats.png16 import decode_png16

EXTENSIONS = ("png", "jpg", "jpeg", "ppm", "pgm", "bmp", "tif", "tiff", "webp", "gif")
MAX_PIXELS = 80_000_000
_PNG_BIT_DEPTH_OFFSET = 24


def frame_size(path: str | Path) -> tuple[int, int]:
    """Return the height and width that `read_frame` would give, reading only the header."""
    with open_image(path) as image:
        # Pillow rotates a TIFF itself, and would decode a whole PNG in search of EXIF data.
        has_exif = "exif" in image.info and image.format != "TIFF"
        is_rotated = has_exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.width, image.height) if is_rotated else (image.height, image.width)


def read_frame(path: str | Path) -> np.ndarray:
    """Read an image as 3×H×W float32, with its EXIF orientation applied.

    Grey is repeated to three channels, alpha is dropped, and 16-bit files keep their precision.
    """
    with open_image(path) as image:
        if image.mode == "F":
            raise UserError(f"{path}: floating-point pixels have no fixed range; save 8 or 16 bits")
        if _is_16_bit_colour_png(image, path) and "exif" not in image.info:
            pixels = decode_png16(Path(path).read_bytes()) / np.float32(257)
        else:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I"):  # convert() would clip 16-bit grey.
                pixels = np.stack([np.asarray(upright) / np.float32(257)] * 3, axis=-1)
            else:
                pixels = np.asarray(upright.convert("RGB"))
    return pixels.transpose(2, 0, 1).astype(np.float32, order="C")


def _is_16_bit_colour_png(image: Image.Image, path: str | Path) -> bool:
    if image.format != "PNG" or image.mode.startswith("I"):
        return False
    with Path(path).open("rb") as file:
        return file.read(_PNG_BIT_DEPTH_OFFSET + 1)[-1] == 16
