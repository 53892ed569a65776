"""Draw flow as arrows over a frame."""

import numpy as np
from PIL import Image, ImageDraw

from runner_flow.measurements import grid_vectors
from runner_flow.viz.colours import colour_flow

_ARROWS_PER_SIDE, _MIN_SPACING = 40, 12
#: The frame is dimmed to this fraction of its brightness, so that the arrows stand out.
_BRIGHTNESS = 0.55
#: The two strokes of an arrow's head, as complex multiples of the arrow.
_HEAD = (-0.3 + 0.15j, -0.3 - 0.15j)


def draw_arrows(frame: np.ndarray, flow: np.ndarray, scale: float) -> np.ndarray:
    """Return an H×W×3 image of a 3×H×W frame with arrows in the colours of its 2×H×W flow.

    A vector of `scale` pixels is drawn as long as the arrows are apart, and none over twice that.
    """
    spacing = max(round(max(flow.shape[1:]) / _ARROWS_PER_SIDE), _MIN_SPACING)
    positions, vectors = grid_vectors(flow, spacing)
    colours = colour_flow(vectors, scale).reshape(-1, 3).tolist()
    image = Image.fromarray((_BRIGHTNESS * frame.transpose(1, 2, 0)).astype(np.uint8, order="C"))
    pen, width = ImageDraw.Draw(image), max(round(spacing / 16), 1)
    starts, motions = ((each[0] + 1j * each[1]).ravel() for each in (positions, vectors))
    for start, motion, colour in zip(starts, motions, colours, strict=True):
        if np.isfinite(motion):
            arrow = spacing * motion / max(scale, abs(motion) / 2)
            tip = start + arrow
            points = (start, tip, tip + _HEAD[0] * arrow, tip, tip + _HEAD[1] * arrow)
            pen.line([(round(p.real), round(p.imag)) for p in points], tuple(colour), width)
    return np.asarray(image)
