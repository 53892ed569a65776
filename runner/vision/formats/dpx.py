"""DPX film scans, which FFmpeg decodes. Their values, logarithmic or not, are used as they are."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from runner.vision.formats.base import ImageFile, ImageHeader
from runner.vision.pixels import Pixels, check_pixel_count, upright, upright_size
from runner.vision.video import decoded_pixels

MAGIC = (b"SDPX", b"XPDS")
#: The orientation, the width, the height, the bit depth and the pixel aspect's two numbers.
_HEADER = "768xH2xII23xB824xII"
_UNDEFINED = (0, 2**32 - 1)
#: The EXIF orientation for each of DPX's.
_ORIENTATIONS = dict(enumerate((1, 2, 4, 3, 5, 6, 8, 7)))


@contextmanager
def open_file(path: Path) -> Iterator[ImageFile]:
    with path.open("rb") as file:
        start = file.read(struct.calcsize(f">{_HEADER}"))
    byte_order = ">" if start.startswith(b"SDPX") else "<"
    code, width, height, bits, wide, high = struct.unpack(byte_order + _HEADER, start)
    check_pixel_count(path, height, width)
    orientation = _ORIENTATIONS.get(code)

    def read(number: int) -> Pixels:
        import av

        decoder = av.CodecContext.create("dpx", "r")
        (frame,) = [*decoder.decode(av.Packet(path.read_bytes())), *decoder.decode(None)]
        pixels = decoded_pixels(frame, height, width, keep_depth=True)
        return replace(pixels, values=upright(pixels.values, orientation))

    aspect = 1 if wide in _UNDEFINED or high in _UNDEFINED else wide / high
    size = upright_size(height, width, orientation)
    yield ImageFile(ImageHeader(size, 1, bits > 8, aspect), read)
