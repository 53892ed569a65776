"""Flow as a picture, in the Middlebury colours (Baker et al., IJCV 2011)."""

import numpy as np
import torch

# Red, yellow, green, cyan, blue and magenta, each with the number of steps to the next.
_CORNERS = ((1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 1, 1), (0, 0, 1), (1, 0, 1))
_STEPS = (15, 6, 4, 11, 13, 6)


def _make_wheel() -> np.ndarray:
    corners = np.array(_CORNERS)
    segments = [
        255 * start + np.outer(255 * np.arange(steps) // steps, end - start)
        for start, end, steps in zip(corners, np.roll(corners, -1, axis=0), _STEPS, strict=True)
    ]
    return (np.concatenate(segments).T / 255).astype(np.float32, order="C")


_WHEEL = _make_wheel()
_SLOPES = np.roll(_WHEEL, -1, axis=1) - _WHEEL
_PIXELS_AT_ONCE = 30_000


def longest_vector(flow: np.ndarray) -> float:
    """The greatest length among the known pixels of a 2×H×W flow; 0 if there is none."""
    lengths = (_lengths(flow[:, rows]) for rows in _bands(flow))
    return max((float(each.max(initial=0, where=np.isfinite(each))) for each in lengths), default=0)


def _lengths(flow: np.ndarray) -> np.ndarray:
    """Here and for angles, torch is vectorised on any CPU, and NumPy is not."""
    return torch.hypot(*torch.from_numpy(flow + np.float32(0))).numpy()


def colour_flow(flow: np.ndarray, radius: float | None = None) -> np.ndarray:
    """An H×W×3 uint8 picture: hue is direction, white is rest, and black is unknown (NaN).

    Args:
        flow: 2×H×W.
        radius: The length that gets full colour; by default the longest. Longer ones are darker.
    """
    radius = (radius or longest_vector(flow)) or 1
    picture = np.empty((*flow.shape[1:], 3), np.uint8)
    for rows in _bands(flow):
        _colour(flow[:, rows], radius, picture[rows])
    return picture


def _bands(flow: np.ndarray) -> list[slice]:
    """Rows that stay in the processor's cache through all the steps."""
    step = max(_PIXELS_AT_ONCE // max(flow.shape[2], 1), 1)
    return [slice(top, top + step) for top in range(0, flow.shape[1], step)]


def _colour(flow: np.ndarray, radius: float, picture: np.ndarray) -> None:
    known = np.isfinite(flow[0]) & np.isfinite(flow[1])
    # Adding zero turns -0.0 into 0.0, which lies on the other side of the wheel's seam.
    flow = (flow if known.all() else np.where(known, flow, 0)) + np.float32(0)
    reach, (u, v) = _lengths(flow) / radius, torch.from_numpy(-flow)
    position = (torch.atan2(v, u).numpy() / np.pi + 1) / 2 * (_WHEEL.shape[1] - 1)
    below = position.astype(np.intp)
    share = position - below.astype(np.float32)
    # Within the radius a colour is 1 - reach·(1 - hue), and beyond it 0.75·hue.
    is_beyond = reach > 1
    strength, start = np.where(is_beyond, np.float32(0.75), reach), 1 - np.float32(0.25) * is_beyond
    scale = np.float32(255) * known
    for channel, (hues, slopes) in enumerate(zip(_WHEEL, _SLOPES, strict=True)):
        hue = hues.take(below) + share * slopes.take(below)
        picture[..., channel] = scale * (start - strength * (1 - hue))


def colour_error(error: np.ndarray, highest: float) -> np.ndarray:
    """An H×W error from black through red and yellow to white at `highest`. NaN is dark blue."""
    known = np.isfinite(error)
    heat = np.where(known, error, 0)[..., None] / (highest or 1) * 3 - np.arange(3)
    return np.where(known[..., None], 255 * heat.clip(0, 1), (0, 0, 96)).astype(np.uint8)
