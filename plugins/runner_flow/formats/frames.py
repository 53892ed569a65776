"""Pictures of any common kind, read as RGB from 0 to 255."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from runner import UserError, open_image
from runner import write_image as write_image
from runner_flow.formats.png16 import decode_deep_png

EXTENSIONS = ("png", "jpg", "jpeg", "ppm", "pgm", "bmp", "tif", "tiff", "webp", "gif")
MOST_PIXELS = 80_000_000
_PNG_BIT_DEPTH_OFFSET = 24


def frame_size(path: str | Path) -> tuple[int, int]:
    """Height and width as `read_frame` gives them, from the header alone."""
    with open_image(path) as image:
        # Pillow turns a TIFF itself, and would decode a whole PNG in search of EXIF data.
        has_exif = "exif" in image.info and image.format != "TIFF"
        on_its_side = has_exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.width, image.height) if on_its_side else (image.height, image.width)


def read_frame(path: str | Path) -> np.ndarray:
    """3×H×W float32, upright. Grey is repeated, alpha is dropped, 16 bits keep their precision."""
    with open_image(path) as image:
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


def _is_deep_colour_png(image: Image.Image, path: str | Path) -> bool:
    if image.format != "PNG" or image.mode.startswith("I"):
        return False
    with Path(path).open("rb") as file:
        return file.read(_PNG_BIT_DEPTH_OFFSET + 1)[-1] == 16
