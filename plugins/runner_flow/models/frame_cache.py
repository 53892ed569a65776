"""A cache of frame features, so that a model encodes each frame of a video only once."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from runner_flow.ops.cpu_fastpath import is_traced


class FrameCacheMixin:
    """Gives a model the `remembering_frames` hook. The model encodes with `encode_frame`."""

    training: bool
    _frame_cache: deque[tuple[Tensor, Tensor]] | None = None

    @contextmanager
    def remembering_frames(self) -> Iterator[None]:
        """Reuse the last two frames' features in this context. The weights must not change."""
        self._frame_cache = deque(maxlen=2)
        try:
            yield
        finally:
            self._frame_cache = None

    def encode_frame(self, encoder: nn.Module, frame: Tensor) -> Tensor:
        """Return `encoder(frame)`, from the cache if it is there. Use one encoder for all calls."""
        if self._frame_cache is None or self.training or is_traced(frame):
            return encoder(frame)
        for cached_frame, features in self._frame_cache:
            if cached_frame.device == frame.device and torch.equal(cached_frame, frame):
                return features
        features = encoder(frame)
        self._frame_cache.append((frame, features))
        return features
