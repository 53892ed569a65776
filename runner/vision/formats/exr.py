"""OpenEXR images, whose values are linear light."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from runner.errors import UserError, import_extra
from runner.vision.formats.base import ImageFile, ImageHeader, reporting_damage
from runner.vision.pixels import Pixels, check_pixel_count

MAGIC = b"v/1\x01"
#: What renderers call the finished image, in a file of several layers.
_MAIN_LAYERS = ("", "rgba", "rgb", "combined", "beauty")


@contextmanager
def open_file(path: Path) -> Iterator[ImageFile]:
    header = _open(path, header_only=True).header()
    aspect = float(header.get("pixelAspectRatio", 1))
    size = _size(header["displayWindow"])
    yield ImageFile(ImageHeader(size, 1, True, aspect), lambda number: _read_image(path))


def read_exr(path: str | Path) -> dict[str, np.ndarray]:
    """Read all channels of an OpenEXR file by name, each as an H×W array of its display window."""
    with reporting_damage(path):
        headers = [part.header for part in _open(Path(path), header_only=True).parts]
        file = _open(Path(path), header_only=False)
        if len(file.parts) < len(headers):  # The library leaves out what it cannot decode.
            raise ValueError("some of its pixels are missing")
        channels: dict[str, np.ndarray] = {}
        for part in file.parts:
            for name, channel in part.channels.items():
                if channel.pixels.shape == _size(part.header["dataWindow"]):  # not subsampled
                    channels.setdefault(name, _in_display_window(channel.pixels, part.header))
        return channels


def _open(path: Path, header_only: bool) -> Any:
    try:
        library = import_extra("OpenEXR", "exr")
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    # From a stream it takes any file name, and raises where it would otherwise print.
    with path.open("rb") as stream, redirect_stdout(io.StringIO()):
        file = library.File(stream, separate_channels=True, header_only=header_only)
    for part in file.parts:
        check_pixel_count(path, *_size(part.header["dataWindow"]))
        check_pixel_count(path, *_size(part.header["displayWindow"]))
    return file


def _size(window: Any) -> tuple[int, int]:
    (left, top), (right, bottom) = (corner.tolist() for corner in window)
    return bottom - top + 1, right - left + 1


def _in_display_window(values: np.ndarray, header: Any) -> np.ndarray:
    """Crop and pad stored pixels to the display window. Their own window may differ by frame."""
    size = _size(header["displayWindow"])
    left, top = (header["dataWindow"][0] - header["displayWindow"][0]).tolist()
    if (left, top, values.shape) == (0, 0, size):
        return values
    image = np.zeros(size, values.dtype)
    target = image[max(top, 0) :, max(left, 0) :]
    visible = values[max(-top, 0) :, max(-left, 0) :][: target.shape[0], : target.shape[1]]
    target[: visible.shape[0], : visible.shape[1]] = visible
    return image


def _read_image(path: Path) -> Pixels:
    channels = read_exr(path)
    rgb = _rgb_names([*channels])
    names = rgb or (["Y"] if "Y" in channels else [name for name in channels if name != "A"])
    values = np.stack([channels[name] for name in names], 2)
    return Pixels(values, None, is_rgb=bool(rgb), is_linear=True)


def _rgb_names(names: Sequence[str]) -> list[str]:
    """Find the red, green and blue channels of the main layer, or else of the first with any."""
    layers: dict[str, dict[str, str]] = {}
    for name in names:
        layer, _, colour = name.rpartition(".")
        colour = {"red": "R", "green": "G", "blue": "B"}.get(colour, colour.upper())
        layers.setdefault(layer, {})[colour] = name
    in_colour = [layer for layer in layers if {*"RGB"} <= layers[layer].keys()]
    in_colour.sort(key=lambda layer: layer.rpartition(".")[2].lower() not in _MAIN_LAYERS)
    if "" in in_colour:
        in_colour = [""]
    return [layers[in_colour[0]][colour] for colour in "RGB"] if in_colour else []
