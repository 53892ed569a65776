"""PNG, JPEG, WebP and the other everyday formats, which Pillow decodes."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from runner.errors import UserError
from runner.vision.formats.base import ImageFile, ImageHeader, reporting_damage
from runner.vision.pixels import MAX_PIXELS, Pixels, check_pixel_count, upright, upright_size

# Only these formats are allowed, since Pillow reads EPS by running Ghostscript.
_FORMATS = ("PNG", "JPEG", "PPM", "BMP", "TIFF", "WEBP", "GIF")
_PNG_BIT_DEPTH_OFFSET = 24
_JPEG_END = b"\xff\xd9"


@contextmanager
def open_image(path: str | Path) -> Iterator[Image.Image]:
    """Open an image file with Pillow. A damaged file raises `UserError`, also while decoding."""
    try:
        # Pillow warns of palette transparency, odd EXIF data and size; none changes the result.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            check_pixel_count(path, image.height, image.width)
            yield image
    except Image.DecompressionBombError:
        raise UserError(f"{path}: the image is over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        formats = ", ".join((*_FORMATS, "EXR", "DPX"))
        raise UserError(f"{path}: not an image ({formats}), or damaged") from None
    except (OSError, SyntaxError, ValueError, EOFError):
        with reporting_damage(path):
            raise


@contextmanager
def open_file(path: Path) -> Iterator[ImageFile]:
    with open_image(path) as image:
        # An MPO is a phone's JPEG, whose further images are previews or depth maps.
        count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        is_deep_colour = _is_16_bit_colour_png(image, path)
        size = upright_size(image.height, image.width, _orientation(image))

        def read(number: int) -> Pixels:
            if is_deep_colour and not number:
                return _read_deep_png(path, image)
            image.seek(number)
            pixels = pixels_of(_loaded(image, path))
            time = image.info.get("timestamp") if image.format == "WEBP" else None
            return replace(pixels, time=None if time is None else time / 1000)

        is_deep = is_deep_colour or image.mode.startswith(("I", "F"))
        yield ImageFile(ImageHeader(size, count, is_deep), read)


def pixels_of(image: Image.Image) -> Pixels:
    """Convert a Pillow image of any mode, and turn it as its EXIF or XMP data says."""
    image.load()  # This turns a TIFF, and finds EXIF data at the end of a PNG.
    orientation = _orientation(image)
    if image.mode == "RGB" or not image.mode.startswith(("I", "F", "L")) or image.mode == "LAB":
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        return Pixels(upright(np.asarray(rgb), orientation), 255, is_rgb=True)
    if image.mode.startswith("L"):
        grey, white = np.asarray(image.getchannel(0)), 255
    elif image.mode == "F":
        grey, white = np.asarray(image), None
    else:  # Pillow opens a 16-bit PGM as 32-bit integers.
        grey, white = np.asarray(image).clip(0, 65535).astype(np.uint16), 65535
    return Pixels(upright(grey[..., None], orientation), white)


def _orientation(image: Image.Image) -> object:
    """Return the EXIF orientation, or None if there is none or the EXIF data is damaged."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        # The PNG class's own method would decode the whole image in search of EXIF data.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return None


def _loaded(image: Image.Image, path: Path) -> Image.Image:
    """Decode an image. A JPEG may lack its end marker, as some cameras leave it out."""
    try:
        image.load()
    except OSError:
        if image.format != "JPEG":
            raise
        # If no pixels are missing, it makes no difference what comes before the marker.
        contents = path.read_bytes()
        plain, padded = (
            Image.open(io.BytesIO(contents + filler + _JPEG_END), formats=["JPEG"])
            for filler in (b"", bytes(range(1, 255)))
        )
        if plain.tobytes() != padded.tobytes():
            raise
        return plain
    return image


def _is_16_bit_colour_png(image: Image.Image, path: Path) -> bool:
    if image.format != "PNG" or image.mode.startswith("I"):
        return False
    with path.open("rb") as file:
        return file.read(_PNG_BIT_DEPTH_OFFSET + 1)[-1] == 16


def _read_deep_png(path: Path, image: Image.Image) -> Pixels:
    """Decode a 16-bit PNG of several channels, of which Pillow would keep only the upper 8 bits."""
    import imagecodecs

    values = imagecodecs.png_decode(path.read_bytes())
    is_rgb = values.shape[2] >= 3
    return Pixels(upright(values[..., : 3 if is_rgb else 1], _orientation(image)), 65535, is_rgb)
