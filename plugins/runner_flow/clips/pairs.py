"""The frame pairs of a clip, and running the model on them as few times as possible."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise

import numpy as np

from runner import Frame
from runner_flow.confidence import EXPECTED_ERROR
from runner_flow.inference.estimator import FlowEstimator
from runner_flow.scene_cuts import is_scene_cut


@dataclass(frozen=True)
class ClipPair:
    """Two consecutive frames of a clip.

    Args:
        is_cut: Whether they seem to be from different scenes.
        earlier: The frames before them that the model wants, back to the start of the scene.
        following: The next pair, if it is in the same scene and `with_following` has added it.
    """

    first: Frame
    second: Frame
    is_cut: bool
    earlier: tuple[Frame, ...]
    following: "ClipPair | None" = None

    @property
    def is_duplicate(self) -> bool:
        """Whether the two frames are identical."""
        return np.array_equal(self.first.pixels, self.second.pixels)

    @property
    def pixels(self) -> list[np.ndarray]:
        return [frame.pixels for frame in (*self.earlier, self.first, self.second)]


def clip_pairs(frames: Iterable[Frame], earlier_frames: int) -> Iterator[ClipPair]:
    """Pair each frame with the next, and keep up to `earlier_frames` before it."""
    earlier: deque[Frame] = deque(maxlen=earlier_frames)
    for first, second in pairwise(frames):
        is_cut = is_scene_cut(first.pixels, second.pixels)
        yield ClipPair(first, second, is_cut, tuple(earlier))
        earlier.append(first)
        if is_cut:
            earlier.clear()


def with_following(pairs: Iterable[ClipPair]) -> Iterator[ClipPair]:
    """Give each pair the next one, unless a scene ends in either."""
    last = None
    for pair in pairs:
        if last:
            yield last if last.is_cut or pair.is_cut else replace(last, following=pair)
        last = pair
    if last:
        yield last


class ClipInference:
    """Estimates what is to be written for each pair of a clip.

    The `past_flow` that a model such as MEMFOF gives for the next pair is this pair's backward
    flow. So that pair is run early, and its outputs are kept for its own turn.
    """

    def __init__(self, estimator: FlowEstimator, kinds: Collection[str]) -> None:
        self._estimator, self._kinds = estimator, kinds
        self._run_early: dict[int, dict[str, np.ndarray]] = {}

    @property
    def is_ahead(self) -> bool:
        """Whether the model has already run on the next pair."""
        return bool(self._run_early)

    def __call__(self, pair: ClipPair, start: np.ndarray | None) -> dict[str, np.ndarray]:
        """Return a pair's "flow", and its "backward" flow and "confidence" if they are needed.

        If the model predicts its own error, that is among them as "own_error".
        """
        needs_more = pair.earlier or {"backward", "occlusion", "confidence"} & {*self._kinds}
        if type(self._estimator) is not FlowEstimator and not needs_more:
            # A subclass may override this method.
            return {"flow": self._estimator.between(pair.first.pixels, pair.second.pixels, start)}
        outputs = self._run_early.get(pair.first.number) or self._estimator.outputs(
            pair.pixels, start
        )
        self._run_early = {}
        backward = cache(partial(self._backward_flow, pair, outputs))
        results = {"flow": outputs["flow"]}
        error, size = outputs.get(EXPECTED_ERROR), outputs["flow"].shape[1:]
        if error is not None and error.shape in (size, (1, *size)):
            results["own_error"] = error.reshape(size)
        if "backward" in self._kinds or "occlusion" in self._kinds:
            results["backward"] = backward()
        if "confidence" in self._kinds:
            results["confidence"] = self._estimator.expected_error(outputs, backward)
        return results

    def _backward_flow(self, pair: ClipPair, outputs: dict[str, np.ndarray]) -> np.ndarray:
        if pair.following and self._estimator.other_flow(outputs, "past_flow") is not None:
            following = self._estimator.outputs(pair.following.pixels)
            self._run_early = {pair.following.first.number: following}
            return following["past_flow"]
        return self._estimator.backward_flow(outputs, pair.first.pixels, pair.second.pixels)
