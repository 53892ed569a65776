"""Chaining links from frame to frame, and keeping the surest chain for each point.

The idea is that of MFT (Neoral, Šerých and Matas, WACV 2024). A longer gap adds fewer small errors,
and can step over an occlusion.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runner_flow.tracking.links import Link, sample

#: This is added to the variance of a chain on which the point is hidden, so that others win.
_HIDDEN = 1e9


class Tracks(NamedTuple):
    """N points: their N×2 positions (x, y), the variance of each, and whether each is visible."""

    positions: Tensor
    variance: Tensor
    visible: Tensor


def _at_start(positions: Tensor) -> Tracks:
    variance = positions.new_zeros(len(positions))
    return Tracks(positions, variance, variance == 0)


def _surest(chains: Sequence[Tracks]) -> Tracks:
    """Choose for each point the chain of least variance, among those that see it if any do."""
    positions, variance, visible = (torch.stack(each) for each in zip(*chains, strict=True))
    best = (variance.double() + _HIDDEN * ~visible).argmin(0), torch.arange(variance.shape[1])
    return Tracks(positions[best], variance[best], visible[best])


class _Chainer:
    """Base class that remembers the result for the first frame, and the `longest_gap` latest."""

    def __init__(self, positions: Tensor, longest_gap: int) -> None:
        self._history, self._longest_gap = {0: _at_start(positions)}, longest_gap

    def step(self, links: Mapping[int, Link]) -> Tracks:
        """Return the result for the next frame, given its links. The first frame has none."""
        if not links:
            return self._history[0]
        index = max(self._history) + 1
        chains = [self._extend(self._history[start], link) for start, link in links.items()]
        self._history[index] = _surest(chains)
        if index > self._longest_gap:
            del self._history[index - self._longest_gap]
        return self._history[index]

    def _extend(self, earlier: Tracks, link: Link) -> Tracks:
        raise NotImplementedError


class PointTracker(_Chainer):
    """Finds where points of the first frame are in each later frame."""

    def _extend(self, earlier: Tracks, link: Link) -> Tracks:
        positions, variance, visible = link.follow(earlier.positions)
        return Tracks(positions, earlier.variance + variance, earlier.visible & visible)


class ReferenceMapper(_Chainer):
    """Finds where each pixel of each later frame is in the first frame. Pixels are in row order."""

    def __init__(self, size: tuple[int, int], longest_gap: int) -> None:
        rows, columns = (torch.arange(side, dtype=torch.float32) for side in size)
        self._size, self._pixels = size, torch.cartesian_prod(rows, columns).flip(1)
        super().__init__(self._pixels, longest_gap)

    def _extend(self, earlier: Tracks, link: Link) -> Tracks:
        landed, variance, visible = link.reversed().follow(self._pixels)
        # Offsets, unlike positions, stay about right beyond the frame's edge.
        known = [*(earlier.positions - self._pixels).T, earlier.variance, earlier.visible.float()]
        there = sample(torch.stack(known).unflatten(1, self._size), landed)
        return Tracks(landed + there[:, :2], there[:, 2] + variance, visible & (there[:, 3] > 0.5))
