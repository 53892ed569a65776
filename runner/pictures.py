"""Picture files, as every plugin reads and writes them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from runner.errors import UserError
from runner.files import write_whole

# Not all of Pillow's formats: it reads EPS by running Ghostscript.
_FORMATS = ("PNG", "JPEG", "PPM", "BMP", "TIFF", "WEBP", "GIF")
_MOST_PIXELS = 80_000_000


@contextmanager
def open_picture(path: str | Path) -> Iterator[Image.Image]:
    """A picture of a common kind. Damage, also that which shows on decoding, is a `UserError`."""
    too_large = UserError(f"{path}: it is over the limit of {_MOST_PIXELS:,} pixels")
    try:
        # Pillow warns of palette transparency, odd EXIF data and size; none changes the result.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > _MOST_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise UserError(f"{path}: not a picture ({', '.join(_FORMATS)}), or damaged") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        reason = getattr(error, "strerror", None) or f"the picture is damaged ({error})"
        raise UserError(f"{path}: {reason[0].lower()}{reason[1:]}") from None


def write_picture(path: str | Path, picture: np.ndarray) -> None:
    """Save an H×W×3 or H×W uint8 array as a PNG, or as a JPEG if the path's extension says so."""
    with write_whole(Path(path)) as file:
        if Path(path).suffix.lower() in (".jpg", ".jpeg"):
            Image.fromarray(picture).save(file, "JPEG", quality=95)
        else:
            Image.fromarray(picture).save(file, "PNG", compress_level=3)
