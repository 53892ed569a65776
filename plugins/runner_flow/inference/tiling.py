"""The flow of a large frame, blended from overlapping tiles."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor

from runner_flow.inference.resizing import resized_flow, resized_frames, scaled
from runner_flow.ops import lands_inside

Size = tuple[int, int]
#: The least share of a tile's side that its neighbour covers too.
_OVERLAP = 0.25


def count_tiles(size: Sequence[int], tile: Size) -> int:
    return math.prod(len(_starts(*sides)) for sides in zip(size, tile, strict=True))


def even_tile(size: Sequence[int], most_pixels: float) -> Size:
    """A tile of at most so many pixels, as square as may be and no larger than its count needs."""
    height = _even_side(size[0], max(math.sqrt(most_pixels), most_pixels / size[1]))
    return height, _even_side(size[1], most_pixels / height)


def in_tiles(
    estimate: Callable[[Tensor, Tensor | None], Tensor],
    frames: Tensor,
    start: Tensor | None,
    tile: Size,
) -> Tensor:
    """`estimate` takes frames and perhaps a first guess, and gives their flow."""
    guesses = [None] * len(frames) if start is None else start.split(1)
    pairs = zip(frames.split(1), guesses, strict=True)
    return torch.cat([_one_pair(estimate, pair, guess, tile) for pair, guess in pairs])


def _one_pair(
    estimate: Callable[[Tensor, Tensor | None], Tensor],
    frames: Tensor,
    start: Tensor | None,
    tile: Size,
) -> Tensor:
    size = frames.shape[-2:]
    # Motion may be longer than the overlap, so each tile of frame 2 is cut where a look at the
    # whole, shrunk pair says that its contents have gone.
    small = scaled(size, math.sqrt(math.prod(tile) / math.prod(size)))
    rough = resized_flow(estimate(resized_frames(frames, small), None), size).nan_to_num(0, 0, 0)
    total, weights = torch.zeros_like(rough), torch.zeros_like(rough[:, :1])
    weight = _fade(tile[0], rough)[:, None] * _fade(tile[1], rough)
    for top, left in product(*map(_starts, size, tile)):
        here = (..., slice(top, top + tile[0]), slice(left, left + tile[1]))
        u, v = rough[here][0].flatten(1).median(1).values.round().tolist()
        u = min(max(int(u), -left), size[1] - tile[1] - left)
        v = min(max(int(v), -top), size[0] - tile[0] - top)
        there = (..., slice(top + v, top + v + tile[0]), slice(left + u, left + u + tile[1]))
        pair = torch.stack([frames[:, :, 0][here], frames[:, :, 1][there]], 2)
        shift = rough.new_tensor([u, v]).view(2, 1, 1)
        flow = estimate(pair, None if start is None else start[here] - shift)
        # A tile cannot know where a pixel goes that leaves it, so another tile's word counts more.
        trust = weight * (lands_inside(rough[here] - shift) + 1e-6)
        total[here] += trust * (flow + shift)
        weights[here] += trust
    return total / weights


def _fade(side: int, like: Tensor) -> Tensor:
    """From near 0 at both ends, where a model sees least, to 1 past the overlap."""
    places = torch.arange(side).to(like) + 0.5
    return (torch.minimum(places, side - places) / (_OVERLAP * side)).clamp_max(1) ** 2


def _count(side: int, tile: float) -> int:
    return max(math.ceil((side / tile - _OVERLAP) / (1 - _OVERLAP) - 1e-9), 1)


def _even_side(side: int, longest: float) -> int:
    count = _count(side, math.floor(longest))
    return math.ceil(side / (count - (count - 1) * _OVERLAP))


def _starts(side: int, tile: int) -> list[int]:
    gaps = _count(side, tile) - 1
    return [0, *((side - tile) * (gap + 1) // gaps for gap in range(gaps))]
