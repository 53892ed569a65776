"""Geometric augmentation: zoom, stretch, rotation, flip and crop in one affine transform.

Combining them means that pixels are resampled only once. A transform is the 3×3 matrix that maps
(x, y, 1) in the crop to its position in the source frame.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_flow.augmentation.rng import bernoulli, randint, uniform

Size = tuple[int, int]
#: As in RAFT's training, some pairs are neither zoomed nor stretched.
_ZOOM_PROBABILITY = _STRETCH_PROBABILITY = 0.8
_EPSILON = 1e-6


def random_transform(
    size: Size,
    crop: Size,
    scale: tuple[float, float] | None,
    stretch: float,
    rotation: float,
    flips: tuple[float, float],
    overshoot: Size,
) -> Tensor:
    """Sample a 3×3 affine matrix from crop to source pixels, with the crop inside the source."""
    zoom = torch.ones(2, dtype=torch.float64)
    if bernoulli(_ZOOM_PROBABILITY):
        zoom *= 2 ** uniform(*scale or (0, 0))
        if bernoulli(_STRETCH_PROBABILITY):
            zoom *= zoom.new_tensor([2 ** uniform(-stretch, stretch) for _ in zoom])
    mirror = zoom.new_tensor([-1 if bernoulli(probability) else 1 for probability in flips])
    linear = _rotation(math.radians(uniform(-rotation, rotation))) * mirror / zoom

    # Half sizes (x, y) of the frame and the crop, measured between the outermost pixel centres.
    source, half = ((zoom.new_tensor(sides[::-1]) - 1) / 2 for sides in (size, crop))
    excess = (linear.abs() @ half / source.clamp_min(_EPSILON)).max()
    linear = linear / excess.clamp_min(1)
    extent = linear.abs() @ half
    spare_x, spare_y = (2 * (source - extent) + _EPSILON).clamp_min(0).long().tolist()
    below, beside = overshoot
    # The offset is in whole pixels, so that a pair that is neither zoomed nor rotated stays sharp.
    left = min(max(randint(-beside, spare_x + beside), 0), spare_x)
    top = min(randint(0, spare_y + below), spare_y)
    return _affine(linear, half, extent + extent.new_tensor([left, top]))


def add_camera_shake(transform: Tensor, crop: Size, std: float) -> Tensor:
    """Add a random shift, rotation and zoom, of standard deviation `std`, to a 3×3 transform."""
    x, y, angle, zoom = (std * torch.randn(4)).tolist()
    half = (transform.new_tensor(crop[::-1]) - 1) / 2
    shift = transform.new_tensor([x * crop[1], y * crop[0]])
    return transform @ _affine(_rotation(angle) * math.exp(zoom), half, half + shift)


def apply_transforms(
    first: Tensor, second: Tensor, crop: Size, frames: Tensor, flow: Tensor, is_sparse: bool
) -> tuple[Tensor, Tensor]:
    """Resample frame 1 with the matrix `first` and frame 2 with `second`; adjust the flow to fit.

    Earlier frames are resampled like frame 1. If `flow` has four channels, the last two lead from
    frame 1 to the frame before. Returns the frames and the flow at the size `crop`.
    """
    positions = _apply(first, _pixels(crop))
    resampled = [_sample(frame, positions) for frame in frames.unbind(1)[:-1]]
    resampled.append(_sample(frames[:, -1], _apply(second, _pixels(crop))))
    transform_flow = _transform_sparse_flow if is_sparse else _transform_dense_flow
    ends = zip(flow.split(2), (second, first), strict=False)
    flows = [transform_flow(each, first, end, crop) for each, end in ends]
    return torch.stack(resampled, 1), torch.cat(flows)


def _pixels(crop: Size) -> Tensor:
    """Return each pixel's x and y, as h×w×2."""
    rows, columns = torch.meshgrid(*map(torch.arange, crop), indexing="ij")
    return torch.stack([columns, rows], -1).double()


def _transform_dense_flow(flow: Tensor, first: Tensor, second: Tensor, crop: Size) -> Tensor:
    """Transform dense flow by interpolating it. Pixels next to unknown ones become NaN."""
    pixels = _pixels(crop)
    positions = _apply(first, pixels)
    unknown = ~flow.isfinite().all(0, keepdim=True)
    sampled = _sample(torch.cat([flow.masked_fill(unknown, 0), unknown]), positions)
    ends = _apply(second.inverse(), positions + sampled[:2].permute(1, 2, 0))
    moved = (ends - pixels).permute(2, 0, 1).float()
    return moved.masked_fill(sampled[2] > 1e-3, torch.nan)


def _transform_sparse_flow(flow: Tensor, first: Tensor, second: Tensor, crop: Size) -> Tensor:
    """Transform sparse flow: each known vector moves to the nearest pixel, and gaps stay NaN."""
    known = flow.isfinite().all(0)
    points = known.nonzero().flip(1).double()
    starts = _apply(first.inverse(), points)
    vectors = _apply(second.inverse(), points + flow[:, known].T) - starts
    x, y = starts.round().long().unbind(1)
    inside = (x >= 0) & (x < crop[1]) & (y >= 0) & (y < crop[0])
    # If several vectors land on one pixel, the last one supplies both components.
    winners = torch.full((crop[0] * crop[1],), -1)
    winners.scatter_reduce_(0, (y * crop[1] + x)[inside], inside.nonzero()[:, 0], "amax")
    return F.pad(vectors.float(), (0, 0, 0, 1), value=math.nan)[winners].T.reshape(2, *crop)


def _sample(channels: Tensor, positions: Tensor) -> Tensor:
    grid = (2 * positions + 1) / positions.new_tensor(channels.shape[:0:-1]) - 1
    return F.grid_sample(
        channels[None], grid[None].float(), padding_mode="border", align_corners=False
    )[0]


def _rotation(radians: float) -> Tensor:
    cos, sin = math.cos(radians), math.sin(radians)
    return torch.tensor([[cos, -sin], [sin, cos]], dtype=torch.float64)


def _affine(linear: Tensor, point: Tensor, target: Tensor) -> Tensor:
    """Return the 3×3 affine matrix with the 2×2 part `linear` that maps `point` to `target`."""
    matrix = torch.eye(3, dtype=linear.dtype)
    matrix[:2, :2], matrix[:2, 2] = linear, target - linear @ point
    return matrix


def _apply(transform: Tensor, points: Tensor) -> Tensor:
    return points @ transform[:2, :2].T + transform[:2, 2]
