"""Flow as a picture, in the Middlebury colours (Baker et al., IJCV 2011)."""

import numpy as np

# Red, yellow, green, cyan, blue and magenta, each with the number of steps to the next.
_CORNERS = ((1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 1, 1), (0, 0, 1), (1, 0, 1))
_STEPS = (15, 6, 4, 11, 13, 6)


def _make_wheel() -> np.ndarray:
    corners = np.array(_CORNERS)
    segments = [
        255 * start + np.outer(255 * np.arange(steps) // steps, end - start)
        for start, end, steps in zip(corners, np.roll(corners, -1, axis=0), _STEPS, strict=True)
    ]
    return (np.concatenate(segments) / 255).astype(np.float32)


_WHEEL = _make_wheel()


def longest_vector(flow: np.ndarray) -> float:
    """The greatest length among the known pixels of a 2×H×W flow; 0 if there is none."""
    lengths = np.hypot(flow[0], flow[1])
    return float(lengths[np.isfinite(lengths)].max(initial=0))


def colour_flow(flow: np.ndarray, radius: float | None = None) -> np.ndarray:
    """An H×W×3 uint8 picture: hue is direction, white is rest, and black is unknown (NaN).

    Args:
        flow: 2×H×W.
        radius: The length that gets full colour; by default the longest. Longer ones are darker.
    """
    known = np.isfinite(flow).all(axis=0)
    # Adding zero turns -0.0 into 0.0, which lies on the other side of the wheel's seam.
    u, v = np.where(known, flow, 0) + np.float32(0)
    reach = (np.hypot(u, v) / ((radius or longest_vector(flow)) or 1))[..., None]
    position = (np.arctan2(-v, -u) / np.pi + 1) / 2 * (len(_WHEEL) - 1)
    below = position.astype(np.intp)
    share = (position - below.astype(np.float32))[..., None]
    hue = _WHEEL[below] + share * (_WHEEL[(below + 1) % len(_WHEEL)] - _WHEEL[below])
    colour = np.where(reach <= 1, 1 - reach * (1 - hue), 0.75 * hue)
    return (255 * colour * known[..., None]).astype(np.uint8)


def colour_error(error: np.ndarray, highest: float) -> np.ndarray:
    """An H×W error from black through red and yellow to white at `highest`. NaN is dark blue."""
    known = np.isfinite(error)
    heat = np.where(known, error, 0)[..., None] / (highest or 1) * 3 - np.arange(3)
    return np.where(known[..., None], 255 * heat.clip(0, 1), (0, 0, 96)).astype(np.uint8)
