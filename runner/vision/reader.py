"""`ImageReader`: from stored values of any depth to the RGB that models take."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from PIL import Image

from runner.components.values import Rule
from runner.console import warn
from runner.errors import UserError, pluralize
from runner.vision.folders import is_stack_or_image
from runner.vision.formats import open_image_file
from runner.vision.formats.pillow import pixels_of
from runner.vision.pixels import Pixels, white_of
from runner.vision.video import VideoFile

_ORDERED = Rule("the lower first", lambda ends: -math.inf < ends[0] < ends[1] < math.inf)
#: The type of an `intensity_range` parameter.
IntensityRange = Literal["auto"] | Annotated[tuple[float, float], _ORDERED]
Source = str | os.PathLike[str] | Image.Image | np.ndarray

#: A range is measured on this many frames, and on about this many values of each.
_NUM_SAMPLED_FRAMES, _NUM_SAMPLED_VALUES = 32, 100_000
#: The percentiles that `auto` makes black and white, so that hot pixels do not count.
_PERCENTILES = (0.1, 99.9)
#: Data that spans less than this fraction of its type's range gets a warning.
_NARROW = 0.1
#: Linear light at this fraction of white is displayed at about half of it.
_LINEAR_MIDDLE = 1 / 9


@dataclass(frozen=True)
class ImageReader:
    """Reads images of any depth and number of channels as RGB from 0 to 255.

    Args:
        intensity_range: The stored values that become black and white. "auto" measures them: on
            all the files given to `fit`, or else on each image. By default, unsigned 8 to 16 bits
            span their whole range, and other types take "auto".
        channel: Read only this channel, counted from 0, as a grey image.
        value_type: The only type that a range of two numbers is for, such as "uint16". `fit` sets
            it, so that a thermal camera's range does not blank out an 8-bit photo.
    """

    intensity_range: IntensityRange | None = None
    channel: int | None = None
    value_type: str | None = None

    def fit(self, sources: Sequence[Source]) -> Self:
        """Return a reader with one range for all these images, stacks or videos, if they need one.

        It warns if 16-bit data uses little of its range. Only a sample of the frames is read.
        """
        if self.value_type:
            return self
        is_auto, samples = self.intensity_range == "auto", []
        chosen = [sources[index] for index in evenly_spaced(len(sources))]
        for source in chosen:
            with suppress(UserError):  # The error is raised when the file is read.
                frames = _sample_frames(source, _NUM_SAMPLED_FRAMES // len(chosen), is_auto)
                samples += [self._sample(pixels, "") for pixels in frames]
        if not samples:
            return self
        name = Counter(sample.type_name for sample in samples).most_common(1)[0][0]
        if isinstance(self.intensity_range, tuple):
            return replace(self, value_type=name)
        alike = [sample for sample in samples if sample.type_name == name]
        pooled = replace(alike[0], values=np.concatenate([sample.values for sample in alike]))
        low, high = _measure_range(pooled)
        if is_auto or pooled.white is None:
            return replace(self, intensity_range=(low, high), value_type=name)
        if 1 < high - low < _NARROW * pooled.white:
            warn(
                f"the images use {(high - low) / pooled.white:.1%} of their range ({low:.0f} to "
                f"{high:.0f} of {pooled.white:.0f}), so they look nearly blank; stretch them with "
                "--intensity_range auto"
            )
        return self

    def read(self, source: Source) -> np.ndarray:
        """Read a file, a Pillow image, or an array of H×W or H×W×C, and return H×W×3.

        The result is uint8 if that loses nothing, and else float32.
        """
        if isinstance(source, Image.Image | np.ndarray):
            return self.to_rgb(_from_memory(source), "the image")
        with open_image_file(os.fspath(source)) as file:
            pixels = file.read(0)
        return self.to_rgb(pixels, os.fspath(source))

    def read_image(self, source: Source) -> Image.Image:
        """Like `read`, but return an 8-bit RGB Pillow image."""
        return Image.fromarray(to_bytes(self.read(source)))

    def to_rgb(self, pixels: Pixels, name: str | Path) -> np.ndarray:
        """Convert decoded values as `read` does. Errors start with `name`."""
        values = self._channels(pixels, name)
        stretch = self._range_for(pixels, name)
        if stretch or pixels.type_name != "uint8":
            low, high = stretch or (0, pixels.white or 1)
            values = _scale(values, low, high, pixels.is_linear)
        return np.ascontiguousarray(values) if values.shape[2] == 3 else values.repeat(3, 2)

    def _range_for(self, pixels: Pixels, name: str | Path) -> tuple[float, float] | None:
        """Return the values of black and white, or None to keep the type's own range."""
        if isinstance(self.intensity_range, tuple) and self.value_type in (None, pixels.type_name):
            return self.intensity_range
        if self.intensity_range == "auto" or pixels.white is None:
            return _measure_range(self._sample(pixels, name))
        return None

    def _channels(self, pixels: Pixels, name: str | Path) -> np.ndarray:
        """Select the one or three channels that make the image."""
        count = pixels.values.shape[2]
        if self.channel is None and (pixels.is_rgb or count == 1):
            return pixels.values[..., :3]
        if self.channel is None:
            raise UserError(
                f"{name} has {count} channels that are not RGB; pick one with --channel, from 0 "
                f"to {count - 1}",
                parameter="channel",
            )
        if self.channel >= count:
            raise UserError(
                f"{name} has {pluralize(count, 'channel')}, so there is no --channel "
                f"{self.channel}; they are counted from 0",
                parameter="channel",
            )
        return pixels.values[..., self.channel, None]

    def _sample(self, pixels: Pixels, name: str | Path) -> Pixels:
        """Return some of an image's finite values, as a flat array."""
        values = self._channels(pixels, name)
        step = math.isqrt(values.size // _NUM_SAMPLED_VALUES) | 1
        values = values[::step, ::step].flatten()
        return replace(pixels, values=values[np.isfinite(values)])


def read_image(path: Path) -> Image.Image:
    """Read an image file as 8-bit RGB, turned upright. `ImageReader` has more options."""
    return ImageReader().read_image(path)


def to_bytes(values: np.ndarray) -> np.ndarray:
    """Round values from 0 to 255 to uint8."""
    return values if values.dtype == np.uint8 else values.round().astype(np.uint8)


def evenly_spaced(length: int, count: int = _NUM_SAMPLED_FRAMES) -> range:
    """Return up to `count` indices that are spread over a sequence."""
    return range(0, length, max(math.ceil(length / count), 1))


def _from_memory(image: Image.Image | np.ndarray) -> Pixels:
    if isinstance(image, Image.Image):
        return pixels_of(image)
    values = np.atleast_3d(image)
    return Pixels(values, white_of(values.dtype), is_rgb=values.shape[2] in (3, 4))


def _sample_frames(source: Source, count: int, with_8_bits: bool) -> Iterator[Pixels]:
    """Decode up to `count` frames that are spread over an image, a stack or a video."""
    if isinstance(source, Image.Image | np.ndarray):
        if (pixels := _from_memory(source)).type_name != "uint8" or with_8_bits:
            yield pixels
    elif is_stack_or_image(Path(source).name):
        with open_image_file(Path(source)) as file:
            if file.header.is_deep or with_8_bits:
                yield from map(file.read, evenly_spaced(file.header.num_frames, count))
    # Deep video in colour is graded for display, and slow to sample.
    elif (video := VideoFile(Path(source))).is_deep_grey or with_8_bits:
        yield from video.sample_pixels(evenly_spaced(video.length, count))


def _measure_range(sample: Pixels) -> tuple[float, float]:
    """Choose the values of black and white for a flat array of finite values."""
    values = sample.values.astype(np.float64)
    if sample.is_linear:  # Lamps and glints may be thousands of times brighter than the scene.
        lit = values[values > 0]
        return 0.0, float(f"{np.percentile(lit, 90) / _LINEAR_MIDDLE:.6g}") if lit.size else 1.0
    if not values.size:
        return 0.0, 1.0
    low, high = np.percentile(values, _PERCENTILES, method="nearest").tolist()
    if low == high:  # a few bright spots on an even ground
        low, high = float(values.min()), float(values.max())
    return low, high if high > low else low + max(1, abs(low) * 1e-6)


def _scale(values: np.ndarray, low: float, high: float, is_linear: bool) -> np.ndarray:
    """Map `low` to 0 and `high` to 255, as float32. Values outside are clipped, and NaN is 0."""
    exact: np.ndarray = values.astype(np.float64 if values.itemsize >= 4 else np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = (exact - low) / ((high - low) / 255)
    if scaled.max() < 0 or scaled.min() > 255:
        warn(f"some images are blank, since they lie outside the range {low:g} to {high:g}")
    scaled = np.fmin(np.fmax(scaled, 0), 255).astype(np.float32, copy=False)
    if not is_linear:
        return scaled
    light = scaled / 255
    compressed = light / (_LINEAR_MIDDLE + (1 - _LINEAR_MIDDLE) * light)  # Reinhard's curve
    displayed: np.ndarray = 255 * np.minimum(compressed, 1) ** (1 / 2.2)
    return displayed
