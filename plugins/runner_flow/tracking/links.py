"""Links: the flow in both directions between a frame and some of the frames before it."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runner import Frame
from runner_flow.inference.estimator import FlowEstimator

DEFAULT_GAPS = (1, 4, 16)
#: A round trip may miss its start by this many pixels, plus this fraction of the motion.
_MAX_MISS, _MAX_RELATIVE_MISS = 1.0, 0.02


class Link(NamedTuple):
    """The flow from one frame to another and back. Each is 3×H×W: u, v and the expected error."""

    forward: Tensor
    backward: Tensor

    def reversed(self) -> "Link":
        return Link(self.backward, self.forward)

    def follow(self, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Move N×2 positions (x, y) to the other frame.

        Returns where they land, the variance that this adds, and whether they are visible there.
        """
        motion, error = sample(self.forward, positions).split([2, 1], 1)
        landed = positions + motion
        miss = (motion + sample(self.backward[:2], landed)).norm(dim=1)
        is_consistent = miss <= _MAX_MISS + _MAX_RELATIVE_MISS * motion.norm(dim=1)
        variance = error[:, 0].square() + miss.square()
        return landed, variance, is_consistent & is_inside(landed, self.forward.shape[1:])


def sample(maps: Tensor, positions: Tensor) -> Tensor:
    """Interpolate C×H×W maps at N×2 positions (x, y), and return N×C."""
    grid = (2 * positions + 1) / positions.new_tensor([maps.shape[2], maps.shape[1]]) - 1
    values = F.grid_sample(maps[None], grid[None, None], padding_mode="border", align_corners=False)
    return values[0, :, 0].T


def is_inside(positions: Tensor, size: Sequence[int]) -> Tensor:
    """Tell which of N×2 positions (x, y) are in a frame. Pixel centres are whole numbers."""
    last = positions.new_tensor([size[1], size[0]]) - 0.5
    return ((positions >= -0.5) & (positions <= last)).all(1)


def linked_frames(
    frames: Iterable[Frame], estimator: FlowEstimator, gaps: Collection[int]
) -> Iterator[tuple[Frame, dict[int, Link]]]:
    """Yield each frame with its links from earlier frames, by their index in `frames`.

    The links come from `gaps` frames before, and from the first frame.
    """
    recent: deque[Frame] = deque(maxlen=max(gaps))
    for index, frame in enumerate(frames):
        if not index:
            first = frame
        starts = {index - gap: recent[-gap] for gap in sorted(gaps) if gap <= index}
        if index:
            starts[0] = first
        yield (
            frame,
            {n: _link(estimator, start.pixels, frame.pixels) for n, start in starts.items()},
        )
        recent.append(frame)


def _link(estimator: FlowEstimator, first: np.ndarray, second: np.ndarray) -> Link:
    there, back = estimator.outputs([first, second]), estimator.outputs([second, first])

    def with_error(outputs: dict[str, np.ndarray], opposite: np.ndarray) -> Tensor:
        error = estimator.expected_error(outputs, lambda: opposite)
        return torch.from_numpy(np.concatenate([outputs["flow"], error[None]])).nan_to_num(1e6)

    return Link(with_error(there, back["flow"]), with_error(back, there["flow"]))
