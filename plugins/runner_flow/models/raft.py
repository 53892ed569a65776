"""RAFT (Teed and Deng, ECCV 2020)."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner import Pretrained, between
from runner_flow.models import raft_weights
from runner_flow.models.raft_parts import Encoder, UpdateBlock, in_context
from runner_flow.ops import CorrelationPyramid, OnDemandPyramid
from runner_flow.ops.cpu_fastpath import is_watched
from runner_flow.predictions import Predictions

_LEVELS = 4
_CELL = 8


class RAFT(nn.Module):
    """Compares all pairs of cells, and refines one flow again and again (5.3 M parameters).

    Args:
        iterations: How often. The paper trains with 12, and scores with 32 on Sintel and 24 on
            KITTI. The same weights fit any number.
        rgb_max: What colours are divided by.
    """

    size_multiple = _CELL
    smallest_size = _CELL * 2 ** (_LEVELS - 1)
    pretrained: ClassVar[Mapping[str, Pretrained]] = raft_weights.LARGE
    _small = False
    _encoded: deque[tuple[Tensor, Tensor]] | None = None

    def __init__(
        self, iterations: Annotated[int, between(1, 1000)] = 12, rgb_max: float = 255.0
    ) -> None:
        super().__init__()
        self.iterations, self.rgb_max, small = iterations, rgb_max, self._small
        depth, self.hidden, context, self.radius = (128, 96, 64, 3) if small else (256, 128, 128, 4)
        self.fnet = Encoder(depth, nn.InstanceNorm2d, small)
        self.cnet = Encoder(self.hidden + context, nn.Identity if small else nn.BatchNorm2d, small)
        looked_up = _LEVELS * (2 * self.radius + 1) ** 2
        self.update_block = UpdateBlock(self.hidden, context, looked_up, small)

    def forward(
        self, frames: Tensor, start: Tensor | None = None, on_demand: bool = False
    ) -> Tensor | Predictions:
        """`start` is a first guess at the flow. `on_demand` saves memory, for the same result."""
        first, second = (2 * (frames / self.rgb_max) - 1).unbind(2)
        correlation = OnDemandPyramid if on_demand else CorrelationPyramid
        pyramid = correlation(self._features(first), self._features(second), _LEVELS)
        state, context = self.cnet(first).tensor_split([self.hidden], dim=1)
        state, update = state.tanh(), in_context(self.update_block, context.relu())

        # In fp32 whatever the weights are in: half precision would round small steps away.
        flow = state.new_zeros(state.shape[0], 2, *state.shape[2:], dtype=torch.float32)
        if start is not None:
            flow = F.avg_pool2d(start.float(), _CELL) / _CELL
        flows = []
        for left in reversed(range(self.iterations)):
            flow = flow.detach()
            state, step = update(state, pyramid.look_up(flow, self.radius), flow)
            flow = flow + step
            if self.training or not left:
                flows.append(self.update_block.upsample(flow, state))
        return Predictions(reversed(flows)) if self.training else flows[-1]

    @contextmanager
    def remembering_frames(self) -> Iterator[None]:
        """Around calls with fixed weights, in which a frame that comes again is encoded once."""
        self._encoded = deque(maxlen=2)
        try:
            yield
        finally:
            self._encoded = None

    def _features(self, frame: Tensor) -> Tensor:
        if self._encoded is None or self.training or is_watched(frame):
            return self.fnet(frame)
        for known, features in self._encoded:
            if known.device == frame.device and torch.equal(known, frame):
                return features
        self._encoded.append((frame, features := self.fnet(frame)))
        return features

    def all_pairs_bytes(self, height: int, width: int) -> int:
        """What the stored correlations of one pair take, and `on_demand` saves."""
        cells = (height // _CELL) * (width // _CELL)
        return 4 * cells**2 * 4 // 3

    def translate_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return raft_weights.under_our_names(weights)


class RAFTSmall(RAFT):
    """A narrower RAFT with bilinear upsampling (1.0 M parameters)."""

    pretrained: ClassVar[Mapping[str, Pretrained]] = raft_weights.SMALL
    _small = True
