"""Many flows in one colour scale: the scale, its legend, and the frames of a video."""

import math
from collections.abc import Iterable
from typing import Annotated

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from runner import Rule
from runner_flow.formats import mp4
from runner_flow.viz.colours import colour_flow

Length = Annotated[float, Rule("above 0", lambda pixels: 0 < pixels < math.inf)]
#: The least motion that gets full colour, so that a still scene's noise stays pale.
_FLOOR_IN_PIXELS, _FLOOR_OF_DIAGONAL = 2.0, 0.005
_LEGEND_SHARE, _LOWEST_LEGEND, _LEGEND_ASPECT = 0.14, 48, 5.5


def reach(flow: np.ndarray) -> float:
    """The length that all but a few stray pixels stay under, or the floor for its size."""
    step = max(round(math.sqrt(flow[0].size / 250_000)), 1)
    lengths = np.hypot(*flow[:, ::step, ::step])
    known = lengths[np.isfinite(lengths)]
    floor = max(_FLOOR_IN_PIXELS, _FLOOR_OF_DIAGONAL * math.hypot(*flow.shape[1:]))
    return max(float(np.percentile(known, 99.5)) if known.size else 0, floor)


def common_scale(reaches: Iterable[float]) -> float:
    """What nearly all pairs stay under, in two digits. One glitch would make the others pale."""
    ordered = sorted(reaches)
    chosen = ordered[len(ordered) - 1 - len(ordered) // 20]
    return float(f"{chosen:.2g}")


def legend(scale: float, height: int = 96, width: int | None = None) -> np.ndarray:
    """A strip with the colour wheel, and what its rim stands for."""
    strip = Image.new("RGB", (width or round(_LEGEND_ASPECT * height), height), (32, 32, 32))
    margin = height // 12
    steps = np.linspace(-1, 1, height - 2 * margin, dtype=np.float32)
    vectors = np.stack(np.meshgrid(steps, steps))
    disc = Image.fromarray(np.hypot(*vectors) <= 1)
    strip.paste(Image.fromarray(colour_flow(vectors, 1)), (margin, margin), disc)
    lines = f"full colour: {scale:g} px; darker: more\nhue: direction; white: at rest"
    font = ImageFont.load_default(max(height // 4, 6))
    ImageDraw.Draw(strip).text((height + margin, height // 2), lines, "white", font, "lm")
    return np.asarray(strip)


class Captioner:
    """Makes a video's frames: pictures of one size that players can decode, above a legend."""

    def __init__(self, size: tuple[int, int], scale: float) -> None:
        height, width = size
        room = 1 + _LEGEND_SHARE
        shrink = min(
            1,
            mp4.LONGEST_SIDE / max(room * height, width),
            math.sqrt(mp4.MOST_PIXELS / (room * height * width)),
        )
        self._size = max(int(width * shrink), 1), max(int(height * shrink), 1)
        self._width = max(self._size[0], round(_LEGEND_ASPECT * _LOWEST_LEGEND))
        tall = min(_LEGEND_SHARE * self._size[1], self._width / _LEGEND_ASPECT)
        self._legend = legend(scale, max(int(tall), _LOWEST_LEGEND), self._width)

    def __call__(self, picture: np.ndarray) -> np.ndarray:
        if picture.shape[1::-1] != self._size:
            picture = np.asarray(Image.fromarray(picture).resize(self._size))
        beside = ((0, 0), (0, self._width - self._size[0]), (0, 0))
        return np.concatenate([np.pad(picture, beside, constant_values=32), self._legend])
