"""Zoom, stretch, turn, flip and crop as one affine map, so that pixels are resampled only once.

A view is the 3×3 matrix that takes (x, y, 1) in the crop to its place in the source frame.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_flow.augmentation.rng import happens, uniform, whole_number

Size = tuple[int, int]
#: As in RAFT's training, some pairs keep their sharpness and their shape.
_CHANCE_OF_ZOOM = _CHANCE_OF_STRETCH = 0.8
_ROUNDING = 1e-6


def random_view(
    size: Size,
    crop: Size,
    scale: tuple[float, float] | None,
    stretch: float,
    rotation: float,
    flips: tuple[float, float],
    overshoot: Size,
) -> Tensor:
    """One whose crop lies wholly inside the source."""
    zoom = torch.ones(2, dtype=torch.float64)
    if happens(_CHANCE_OF_ZOOM):
        zoom *= 2 ** uniform(*scale or (0, 0))
        if happens(_CHANCE_OF_STRETCH):
            zoom *= zoom.new_tensor([2 ** uniform(-stretch, stretch) for _ in zoom])
    mirror = zoom.new_tensor([-1 if happens(chance) else 1 for chance in flips])
    linear = _turn(math.radians(uniform(-rotation, rotation))) * mirror / zoom

    # Half-widths between the outermost pixels' centres, as x and y.
    source, half = ((zoom.new_tensor(sides[::-1]) - 1) / 2 for sides in (size, crop))
    excess = (linear.abs() @ half / source.clamp_min(_ROUNDING)).max()
    linear = linear / excess.clamp_min(1)
    reach = linear.abs() @ half
    spare_x, spare_y = (2 * (source - reach) + _ROUNDING).clamp_min(0).long().tolist()
    below, beside = overshoot
    # Whole pixels, so that a pair that is neither zoomed nor turned is not blurred.
    left = min(max(whole_number(-beside, spare_x + beside), 0), spare_x)
    top = min(whole_number(0, spare_y + below), spare_y)
    return _affine(linear, half, reach + reach.new_tensor([left, top]))


def shaken(view: Tensor, crop: Size, deviation: float) -> Tensor:
    """The view after a small move of the camera."""
    x, y, turn, zoom = (deviation * torch.randn(4)).tolist()
    half = (view.new_tensor(crop[::-1]) - 1) / 2
    shift = view.new_tensor([x * crop[1], y * crop[0]])
    return view @ _affine(_turn(turn) * math.exp(zoom), half, half + shift)


def seen_through(
    first: Tensor, second: Tensor, crop: Size, frames: Tensor, flow: Tensor, is_sparse: bool
) -> tuple[Tensor, Tensor]:
    """Each frame through its own view, and the flow between the two results."""
    rows, columns = torch.meshgrid(*map(torch.arange, crop), indexing="ij")
    pixels = torch.stack([columns, rows], -1).double()
    places = _apply(first, pixels)
    pair = [_sample(frames[:, 0], places), _sample(frames[:, 1], _apply(second, pixels))]
    if is_sparse:
        return torch.stack(pair, 1), _scattered(flow, first, second, crop)
    unknown = ~flow.isfinite().all(0, keepdim=True)
    sampled = _sample(torch.cat([flow.masked_fill(unknown, 0), unknown]), places)
    ends = _apply(second.inverse(), places + sampled[:2].permute(1, 2, 0))
    moved = (ends - pixels).permute(2, 0, 1).float()
    return torch.stack(pair, 1), moved.masked_fill(sampled[2] > 1e-3, torch.nan)


def _scattered(flow: Tensor, first: Tensor, second: Tensor, crop: Size) -> Tensor:
    """Each known vector goes to the nearest pixel. Those in between stay unknown."""
    known = flow.isfinite().all(0)
    points = known.nonzero().flip(1).double()
    starts = _apply(first.inverse(), points)
    vectors = _apply(second.inverse(), points + flow[:, known].T) - starts
    x, y = starts.round().long().unbind(1)
    inside = (x >= 0) & (x < crop[1]) & (y >= 0) & (y < crop[0])
    # Of several that land on one pixel the last wins, with both of its components.
    winners = torch.full((crop[0] * crop[1],), -1)
    winners.scatter_reduce_(0, (y * crop[1] + x)[inside], inside.nonzero()[:, 0], "amax")
    return F.pad(vectors.float(), (0, 0, 0, 1), value=math.nan)[winners].T.reshape(2, *crop)


def _sample(channels: Tensor, places: Tensor) -> Tensor:
    grid = (2 * places + 1) / places.new_tensor(channels.shape[:0:-1]) - 1
    return F.grid_sample(
        channels[None], grid[None].float(), padding_mode="border", align_corners=False
    )[0]


def _turn(radians: float) -> Tensor:
    cos, sin = math.cos(radians), math.sin(radians)
    return torch.tensor([[cos, -sin], [sin, cos]], dtype=torch.float64)


def _affine(linear: Tensor, point: Tensor, image: Tensor) -> Tensor:
    """The map with this linear part that takes `point` to `image`."""
    matrix = torch.eye(3, dtype=linear.dtype)
    matrix[:2, :2], matrix[:2, 2] = linear, image - linear @ point
    return matrix


def _apply(view: Tensor, points: Tensor) -> Tensor:
    return points @ view[:2, :2].T + view[:2, 2]
