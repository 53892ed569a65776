"""Numbers from a flow field: its dominant motion, its speeds, and vectors on a grid."""

import math
from typing import NamedTuple

import numpy as np
import torch

from runner_flow.ops.propagation import dominant_motion

#: The dominant motion is fitted to a grid with about this many vectors along the longer side.
_FIT_SIDE = 96
#: A vector counts as following the dominant motion if it is within this many pixels of it.
_FIT_TOLERANCE = 0.5


class Motion(NamedTuple):
    """What summarises one flow field. Lengths are in pixels.

    Args:
        u: The dominant motion at the frame's centre, to the right.
        v: The same, downwards.
        rotation: Its rotation in degrees, clockwise on the screen.
        zoom: Its magnification, where 1 is none.
        mean_speed: The mean length of all vectors.
        p95_speed: The length that 95 % of the vectors stay under.
    """

    u: float
    v: float
    rotation: float
    zoom: float
    mean_speed: float
    p95_speed: float


def summarise(flow: np.ndarray) -> Motion:
    """Measure a 2×H×W flow. Unknown vectors are left out."""
    lengths = np.hypot(*flow)
    known = np.isfinite(lengths)
    if not known.any():
        return Motion(*[math.nan] * 6)
    height, width = lengths.shape
    step = math.ceil(max(height, width) / _FIT_SIDE)
    vectors = torch.from_numpy(np.nan_to_num(flow[:, ::step, ::step]))[None].double()
    weights = torch.from_numpy(known[::step, ::step])[None, None].double()
    fitted = dominant_motion(vectors, weights, _FIT_TOLERANCE)[0].numpy()
    rows, columns = fitted.shape[1:]
    per_x = (fitted[:, 0, -1] - fitted[:, 0, 0]) / (step * max(columns - 1, 1))
    per_y = (fitted[:, -1, 0] - fitted[:, 0, 0]) / (step * max(rows - 1, 1))
    u, v = fitted[:, 0, 0] + per_x * (width - 1) / 2 + per_y * (height - 1) / 2
    # The similarity transform that is nearest to the affine one.
    cosine, sine = 1 + (per_x[0] + per_y[1]) / 2, (per_x[1] - per_y[0]) / 2
    rotation, zoom = math.degrees(math.atan2(sine, cosine)), math.hypot(cosine, sine)
    speeds = float(lengths[known].mean(dtype=np.float64)), float(np.percentile(lengths[known], 95))
    return Motion(float(u), float(v), rotation, zoom, *speeds)


def grid_vectors(flow: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Average a 2×H×W flow over cells of `step`×`step` pixels, which are smaller at two edges.

    Returns the cells' centres (x, y) and their vectors, each as 2×h×w. The centre of the top left
    pixel is (0, 0). A cell without a known vector is NaN.
    """
    rows, columns = (np.arange(0, side, step) for side in flow.shape[1:])

    def sums(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(np.add.reduceat(values, columns, -1, np.float64), rows, -2)

    with np.errstate(invalid="ignore"):
        vectors = sums(np.nan_to_num(flow)) / sums(np.isfinite(flow[0]))
    y, x = (
        (starts + np.minimum(starts + step, side) - 1) / 2
        for starts, side in zip((rows, columns), flow.shape[1:], strict=True)
    )
    return np.stack(np.meshgrid(x, y)), vectors.astype(np.float32)
