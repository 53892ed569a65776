"""A cache of frame features, so that a model encodes each frame of a video only once."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from runner import hooks_of
from runner_flow.hooks import FlowModelHooks
from runner_flow.ops.cpu_fastpath import is_traced


class FrameCacheMixin:
    """A model mixin that caches frame features, so that each video frame is encoded only once.

    The model must call `encode_frame`. The cache is active inside `remembering_frames()`.
    """

    training: bool
    _frame_cache: deque[tuple[Tensor, Any]] | None = None

    @contextmanager
    def remembering_frames(self) -> Iterator[None]:
        """Cache the latest frames' features in this context. Weights must not change in it."""
        self._frame_cache = deque(maxlen=2 + hooks_of(self, FlowModelHooks).earlier_frames)
        try:
            yield
        finally:
            self._frame_cache = None

    def encode_frame(self, encoder: Callable[[Tensor], Any], frame: Tensor) -> Any:
        """Return `encoder(frame)`, cached if possible. All calls must pass the same encoder."""
        if self._frame_cache is None or self.training or is_traced(frame):
            return encoder(frame)
        for cached_frame, features in self._frame_cache:
            if cached_frame.device == frame.device and torch.equal(cached_frame, frame):
                return features
        features = encoder(frame)
        self._frame_cache.append((frame, features))
        return features
