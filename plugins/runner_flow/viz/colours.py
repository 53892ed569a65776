"""Render flow as an image, with the Middlebury colour wheel (Baker et al., IJCV 2011)."""

import numpy as np
import torch

# Red, yellow, green, cyan, blue and magenta, each with the number of steps to the next.
_CORNERS = ((1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 1, 1), (0, 0, 1), (1, 0, 1))
_STEPS = (15, 6, 4, 11, 13, 6)


def _make_wheel() -> np.ndarray:
    """Build the 3×55 table of RGB colours around the wheel, from 0 to 1."""
    corners = np.array(_CORNERS)
    segments = [
        255 * start + np.outer(255 * np.arange(steps) // steps, end - start)
        for start, end, steps in zip(corners, np.roll(corners, -1, axis=0), _STEPS, strict=True)
    ]
    return (np.concatenate(segments).T / 255).astype(np.float32, order="C")


_WHEEL = _make_wheel()
_SLOPES = np.roll(_WHEEL, -1, axis=1) - _WHEEL
_PIXELS_PER_CHUNK = 30_000


def longest_vector(flow: np.ndarray) -> float:
    """Return the largest magnitude among the finite vectors of a 2×H×W flow, or 0."""
    lengths = (_magnitudes(flow[:, rows]) for rows in _row_chunks(flow))
    return max((float(each.max(initial=0, where=np.isfinite(each))) for each in lengths), default=0)


def _magnitudes(flow: np.ndarray) -> np.ndarray:
    """Return the H×W lengths of a 2×H×W flow. torch's hypot, unlike NumPy's, is vectorised."""
    return torch.hypot(*torch.from_numpy(flow + np.float32(0))).numpy()


def colour_flow(flow: np.ndarray, radius: float | None = None) -> np.ndarray:
    """Render flow as an H×W×3 uint8 image.

    Hue shows the direction. White is no motion, and black is unknown (NaN).

    Args:
        flow: 2×H×W.
        radius: The magnitude that gets full colour; by default the largest. Longer vectors are
            darker.
    """
    radius = (radius or longest_vector(flow)) or 1
    image = np.empty((*flow.shape[1:], 3), np.uint8)
    for rows in _row_chunks(flow):
        _colour_into(flow[:, rows], radius, image[rows])
    return image


def _row_chunks(flow: np.ndarray) -> list[slice]:
    """Split a 2×H×W flow's rows into slices that are small enough to stay in the CPU cache."""
    step = max(_PIXELS_PER_CHUNK // max(flow.shape[2], 1), 1)
    return [slice(top, top + step) for top in range(0, flow.shape[1], step)]


def _colour_into(flow: np.ndarray, radius: float, image: np.ndarray) -> None:
    """Colour-code a 2×H×W flow into the H×W×3 `image`. Length `radius` gets full colour."""
    known = np.isfinite(flow[0]) & np.isfinite(flow[1])
    # Adding zero turns -0.0 into 0.0, which lies on the other side of the wheel's seam.
    flow = (flow if known.all() else np.where(known, flow, 0)) + np.float32(0)
    magnitude, (u, v) = _magnitudes(flow) / radius, torch.from_numpy(-flow)
    position = (torch.atan2(v, u).numpy() / np.pi + 1) / 2 * (_WHEEL.shape[1] - 1)
    below = position.astype(np.intp)
    fraction = position - below.astype(np.float32)
    # Within the radius a colour is 1 - magnitude·(1 - hue), and beyond it 0.75·hue.
    is_beyond = magnitude > 1
    strength = np.where(is_beyond, np.float32(0.75), magnitude)
    start = 1 - np.float32(0.25) * is_beyond
    scale = np.float32(255) * known
    for channel, (hues, slopes) in enumerate(zip(_WHEEL, _SLOPES, strict=True)):
        hue = hues.take(below) + fraction * slopes.take(below)
        image[..., channel] = scale * (start - strength * (1 - hue))


def colour_heat(values: np.ndarray, highest: float) -> np.ndarray:
    """Render H×W values as a heat map, from black at 0 through red and yellow to white.

    White starts at `highest`, and NaN is dark blue.
    """
    known = np.isfinite(values)
    heat = np.where(known, values, 0)[..., None] / (highest or 1) * 3 - np.arange(3)
    return np.where(known[..., None], 255 * heat.clip(0, 1), (0, 0, 96)).astype(np.uint8)
