"""Draw tracked points, and the paths that they came by, over a frame."""

import numpy as np
from PIL import Image, ImageColor, ImageDraw

#: A trail covers this many frames.
TRAIL_LENGTH = 20
#: Steps of this many degrees give neighbouring points very different hues.
_GOLDEN_ANGLE = 137.5


def draw_trails(frame: np.ndarray, positions: np.ndarray, visible: np.ndarray) -> Image.Image:
    """Draw the visible points over a 3×H×W frame, each with its trail since it was last hidden.

    `positions` is T×N×2 and `visible` is T×N, for the latest frames. This frame is the last.
    """
    image = Image.fromarray(frame.transpose(1, 2, 0).round().astype(np.uint8, order="C"))
    pen, radius = ImageDraw.Draw(image), max(round(max(image.size) / 400), 2)
    trail_lengths = visible[::-1].cumprod(0).sum(0)
    for point in np.flatnonzero(trail_lengths).tolist():
        colour = ImageColor.getrgb(f"hsv({point * _GOLDEN_ANGLE % 360},85%,100%)")
        trail = positions[-trail_lengths[point] :, point].round()
        pen.line(trail.ravel().tolist(), colour, radius // 2)
        pen.circle(trail[-1].tolist(), radius, colour, "black")
    return image
