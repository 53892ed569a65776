"""Tiled inference: estimate the flow of a large frame from overlapping tiles, and blend them."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor

from runner_flow.inference.resizing import resize_flow, resize_frames, scale_size
from runner_flow.ops import lands_inside

Size = tuple[int, int]
#: The minimum overlap of neighbouring tiles, as a fraction of a tile's side.
_OVERLAP = 0.25


def count_tiles(size: Sequence[int], tile: Size) -> int:
    """Return how many tiles cover a frame."""
    return math.prod(len(_offsets(*sides)) for sides in zip(size, tile, strict=True))


def choose_tile_size(size: Sequence[int], max_pixels: float) -> Size:
    """Choose a nearly square tile of at most `max_pixels`.

    The tile is then shrunk as far as possible without needing more tiles.
    """
    height = _shortest_side(size[0], max(math.sqrt(max_pixels), max_pixels / size[1]))
    return height, _shortest_side(size[1], max_pixels / height)


def estimate_in_tiles(
    estimate: Callable[[Tensor, Tensor | None], Tensor],
    frames: Tensor,
    start: Tensor | None,
    tile: Size,
) -> Tensor:
    """Estimate the flow of a batch of frames tile by tile.

    `estimate` takes frames and an optional initial flow, and returns their flow. Any channels after
    the first two are blended like the flow.
    """
    starts = [None] * len(frames) if start is None else start.split(1)
    pairs = zip(frames.split(1), starts, strict=True)
    return torch.cat(
        [_estimate_pair(estimate, pair, pair_start, tile) for pair, pair_start in pairs]
    )


def _estimate_pair(
    estimate: Callable[[Tensor, Tensor | None], Tensor],
    frames: Tensor,
    start: Tensor | None,
    tile: Size,
) -> Tensor:
    size = frames.shape[-2:]
    # Motion may be longer than the overlap. So first estimate a coarse flow on the downscaled pair,
    # and shift each tile of frame 2 by the median of that flow.
    small = scale_size(size, math.sqrt(math.prod(tile) / math.prod(size)))
    downscaled = estimate(resize_frames(frames, small), None)
    coarse = resize_flow(downscaled[:, :2], size).nan_to_num(0, 0, 0)
    total = coarse.new_zeros(1, downscaled.shape[1], *size)
    weights = torch.zeros_like(coarse[:, :1])
    weight = _blend_weights(tile[0], coarse)[:, None] * _blend_weights(tile[1], coarse)
    for top, left in product(*map(_offsets, size, tile)):
        window1 = (..., slice(top, top + tile[0]), slice(left, left + tile[1]))
        u, v = coarse[window1][0].flatten(1).median(1).values.round().tolist()
        u, v = _clamp_shift(int(u), int(v), (top, left), tile, size)
        pair = _cut_tiles(frames, (top, left), tile, u, v)
        shift = coarse.new_tensor([u, v]).view(2, 1, 1)
        flow = estimate(pair, None if start is None else start[window1] - shift)
        # A tile cannot match a pixel that moves out of it, so other tiles get more weight there.
        confidence = weight * (lands_inside(coarse[window1] - shift) + 1e-6)
        total[window1] += confidence * torch.cat([flow[:, :2] + shift, flow[:, 2:]], 1)
        weights[window1] += confidence
    return total / weights


def _clamp_shift(u: int, v: int, corner: Size, tile: Size, size: Sequence[int]) -> tuple[int, int]:
    """Limit a shift so that the tile at `corner` stays inside the frame."""
    top, left = corner
    return min(max(u, -left), size[1] - tile[1] - left), min(max(v, -top), size[0] - tile[0] - top)


def _cut_tiles(frames: Tensor, corner: Size, tile: Size, u: int, v: int) -> Tensor:
    """Cut a tile from each frame, following a motion of (u, v) from frame 1's at `corner`."""
    first, tiles = frames[:, :, -2], []
    for time, frame in enumerate(frames.unbind(2), start=2 - frames.shape[2]):
        is_repeated = time < 0 and torch.equal(frame, first)  # as at the start of a clip
        steps = 0 if is_repeated else time
        x, y = _clamp_shift(steps * u, steps * v, corner, tile, frames.shape[-2:])
        tiles.append(frame.narrow(-2, corner[0] + y, tile[0]).narrow(-1, corner[1] + x, tile[1]))
    return torch.stack(tiles, 2)


def _blend_weights(side: int, like: Tensor) -> Tensor:
    """Return 1-D blending weights for a tile's side: near 0 at the ends, and 1 past the overlap.

    The ends get less weight because the model sees the least context there.
    """
    positions = torch.arange(side).to(like) + 0.5
    return (torch.minimum(positions, side - positions) / (_OVERLAP * side)).clamp_max(1) ** 2


def _tiles_along(side: int, tile: float) -> int:
    """Return how many overlapping tiles of length `tile` cover a frame side of length `side`."""
    return max(math.ceil((side / tile - _OVERLAP) / (1 - _OVERLAP) - 1e-9), 1)


def _shortest_side(side: int, longest: float) -> int:
    """Return the shortest tile length that covers `side` with as few tiles as length `longest`."""
    count = _tiles_along(side, math.floor(longest))
    return math.ceil(side / (count - (count - 1) * _OVERLAP))


def _offsets(side: int, tile: int) -> list[int]:
    """Return the evenly spaced offsets of the tiles along one side."""
    gaps = _tiles_along(side, tile) - 1
    return [0, *((side - tile) * (gap + 1) // gaps for gap in range(gaps))]
