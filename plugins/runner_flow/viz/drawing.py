"""Choose one colour scale for many flow images, draw its legend, and add it to video frames."""

import math
from collections.abc import Iterable
from typing import Annotated

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from runner import Rule, mp4_scale
from runner_flow.viz.colours import colour_flow, longest_vector

Length = Annotated[float, Rule("above 0", lambda pixels: 0 < pixels < math.inf)]
#: Lower bounds of the colour scale, so that the noise in a still scene stays pale.
_MIN_SCALE_IN_PIXELS, _MIN_SCALE_PER_DIAGONAL = 2.0, 0.005
#: A vector does not count for the colour scale if its expected error is more than this part of it.
_MAX_RELATIVE_ERROR = 0.5
_LEGEND_FRACTION, _MIN_LEGEND_HEIGHT, _LEGEND_ASPECT = 0.14, 48, 5.5


def robust_max(flow: np.ndarray, expected_error: np.ndarray | None = None) -> float:
    """Return the 99.5th percentile of a 2×H×W flow's confident magnitudes, as a colour scale.

    The result is at least 2 pixels and 0.5 % of the diagonal, so that noise stays pale.
    """
    step = max(round(math.sqrt(flow[0].size / 250_000)), 1)
    error = None if expected_error is None else expected_error[::step, ::step]
    lengths = np.hypot(*confident_part(flow[:, ::step, ::step], error))
    known = lengths[np.isfinite(lengths)]
    return max(float(np.percentile(known, 99.5)) if known.size else 0, _min_scale(flow))


def image_scale(flow: np.ndarray, expected_error: np.ndarray | None = None) -> float:
    """Choose the colour scale of a single 2×H×W flow: its longest confident vector.

    It has the lower bound of `robust_max`.
    """
    return max(longest_vector(confident_part(flow, expected_error)), _min_scale(flow))


def confident_part(flow: np.ndarray, expected_error: np.ndarray | None) -> np.ndarray:
    """Return the flow with zeros where its H×W expected error is large for the vector's length."""
    if expected_error is None:
        return flow
    is_confident = np.square(expected_error / _MAX_RELATIVE_ERROR) <= np.square(flow).sum(0)
    confident: np.ndarray = flow * is_confident
    return confident


def _min_scale(flow: np.ndarray) -> float:
    return max(_MIN_SCALE_IN_PIXELS, _MIN_SCALE_PER_DIAGONAL * math.hypot(*flow.shape[1:]))


def common_scale(maxima: Iterable[float]) -> float:
    """Choose the motion in pixels that gets full colour, from each pair's `robust_max`.

    It is their 95th percentile, rounded to two digits. With the maximum, one outlier would make all
    other pairs pale.
    """
    ordered = sorted(maxima)
    chosen = ordered[len(ordered) - 1 - len(ordered) // 20]
    return float(f"{chosen:.2g}")


def paste_colour_wheel(page: Image.Image, corner: tuple[int, int], diameter: int) -> None:
    """Draw the flow's colour wheel onto an image."""
    steps = np.linspace(-1, 1, diameter, dtype=np.float32)
    vectors = np.stack(np.meshgrid(steps, steps))
    disc = Image.fromarray(np.hypot(*vectors) <= 1)
    page.paste(Image.fromarray(colour_flow(vectors, 1)), corner, disc)


def legend(scale: float, height: int = 96, width: int | None = None) -> np.ndarray:
    """Draw an RGB legend: the flow colour wheel, with a note that full colour is `scale` pixels."""
    strip = Image.new("RGB", (width or round(_LEGEND_ASPECT * height), height), (32, 32, 32))
    margin = height // 12
    paste_colour_wheel(strip, (margin, margin), height - 2 * margin)
    lines = f"full colour: {scale:g} px; darker: more\nhue: direction; white: at rest"
    font = ImageFont.load_default(max(height // 4, 6))
    ImageDraw.Draw(strip).text((height + margin, height // 2), lines, "white", font, "lm")
    return np.asarray(strip)


class Captioner:
    """Adds the colour legend below each flow image, and shrinks images too large for an MP4."""

    def __init__(self, size: tuple[int, int], scale: float) -> None:
        height, width = size
        shrink = mp4_scale((1 + _LEGEND_FRACTION) * height, width)
        self._size = max(int(width * shrink), 1), max(int(height * shrink), 1)
        self._width = max(self._size[0], round(_LEGEND_ASPECT * _MIN_LEGEND_HEIGHT))
        legend_height = min(_LEGEND_FRACTION * self._size[1], self._width / _LEGEND_ASPECT)
        self._legend = legend(scale, max(int(legend_height), _MIN_LEGEND_HEIGHT), self._width)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        if image.shape[1::-1] != self._size:
            image = np.asarray(Image.fromarray(image).resize(self._size))
        margins = ((0, 0), (0, self._width - self._size[0]), (0, 0))
        return np.concatenate([np.pad(image, margins, constant_values=32), self._legend])
