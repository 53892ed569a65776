"""A cache of frame features, so that a model encodes each frame of a video only once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from runner import hooks_of
from runner_flow.hooks import FlowModelHooks
from runner_flow.ops.cpu_fastpath import is_traced


@dataclass
class _Entry:
    frame: Tensor
    features: Any = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class _FrameCache:
    """Keeps the features of the latest frames: `size` of them, and one more for each thread."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: list[_Entry] = []
        self._threads: set[int] = set()
        self._lock = threading.Lock()

    def encode(self, encoder: Callable[[Tensor], Any], frame: Tensor) -> Any:
        entry = self._find_or_add(frame)
        with entry.lock:  # A second thread that needs this frame waits for the first.
            if entry.features is None:
                entry.features = encoder(frame)
        return entry.features

    def _find_or_add(self, frame: Tensor) -> _Entry:
        with self._lock:
            self._threads.add(threading.get_ident())
            for entry in self._entries:
                if entry.frame.device == frame.device and torch.equal(entry.frame, frame):
                    return entry
            self._entries = [*self._entries, _Entry(frame)][-self._size - len(self._threads) :]
            return self._entries[-1]


class FrameCacheMixin:
    """A model mixin that caches frame features, so that each video frame is encoded only once.

    The model must call `encode_frame`. The cache is active inside `remembering_frames()`.
    """

    training: bool
    _frame_cache: _FrameCache | None = None

    @contextmanager
    def remembering_frames(self) -> Iterator[None]:
        """Cache the latest frames' features in this context. Weights must not change in it."""
        self._frame_cache = _FrameCache(1 + hooks_of(self, FlowModelHooks).earlier_frames)
        try:
            yield
        finally:
            self._frame_cache = None

    def encode_frame(self, encoder: Callable[[Tensor], Any], frame: Tensor) -> Any:
        """Return `encoder(frame)`, cached if possible. All calls must pass the same encoder."""
        if self._frame_cache is None or self.training or is_traced(frame):
            return encoder(frame)
        return self._frame_cache.encode(encoder, frame)
