"""Render flow as an image, with the Middlebury colour wheel (Baker et al., IJCV 2011)."""

from functools import cache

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
_PIXELS_PER_CHUNK = 30_000
#: The colour table has so many hues and strengths that it is within one level of the exact colour.
_LAST_HUE, _FULL_STRENGTH = 64 * (_WHEEL.shape[1] - 1), 255
#: Its last two strengths are for vectors beyond the radius, and for unknown ones.
_BEYOND, _UNKNOWN = _FULL_STRENGTH + 1, _FULL_STRENGTH + 2


@cache
def _colour_table() -> np.ndarray:
    """Build the colours of all strengths and hues, with the hue as the faster index.

    Each is one uint32 with the bytes R, G, B and 0, since NumPy gathers those fastest.
    """
    steps = np.arange(_WHEEL.shape[1])
    positions = np.linspace(0, steps[-1], _LAST_HUE + 1)
    hues = np.stack([np.interp(positions, steps, each) for each in _WHEEL], 1).astype(np.float32)
    strengths = np.arange(_FULL_STRENGTH + 1, dtype=np.float32)[:, None, None]
    within = (255 - strengths * (1 - hues)).astype(np.uint8).reshape(-1, 3)
    beyond = (0.75 * 255 * hues).astype(np.uint8)
    colours = np.concatenate([within, beyond, np.zeros_like(beyond)])
    return np.pad(colours, [(0, 0), (0, 1)]).view(np.uint32)[:, 0]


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
    # Adding zero turns -0.0 into 0.0, which lies on the other side of the wheel's seam.
    u, v = torch.from_numpy(np.add(flow, np.float32(0), order="C")).neg_()
    hue = torch.atan2(v, u).add_(np.pi).mul_(_LAST_HUE / (2 * np.pi)).round_().numpy()
    magnitude = torch.hypot(u, v).numpy()
    strength = np.rint(magnitude * (_FULL_STRENGTH / radius))
    if not (longest := magnitude.max(initial=0)) <= radius:
        np.copyto(strength, _BEYOND, where=magnitude > radius)
    if not np.isfinite(longest):
        is_unknown = ~np.isfinite(magnitude)
        strength[is_unknown], hue[is_unknown] = _UNKNOWN, 0
    indices = (strength * (_LAST_HUE + 1) + hue).astype(np.intp)
    colours = _colour_table().take(indices, mode="clip").view(np.uint8)
    for channel in range(3):
        image[..., channel] = colours[:, channel::4]


def colour_heat(values: np.ndarray, highest: float) -> np.ndarray:
    """Render H×W values as a heat map, from black at 0 through red and yellow to white.

    White starts at `highest`, and NaN is dark blue.
    """
    known = np.isfinite(values)
    heat = np.where(known, values, 0)[..., None] / (highest or 1) * 3 - np.arange(3)
    return np.where(known[..., None], 255 * heat.clip(0, 1), (0, 0, 96)).astype(np.uint8)
