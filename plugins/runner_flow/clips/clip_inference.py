"""Running the model on a clip's pairs as few times as possible."""

from collections.abc import Collection, Sequence
from functools import cache, partial

import numpy as np

from runner_flow.clips.pairs import ClipPair
from runner_flow.confidence import EXPECTED_ERROR
from runner_flow.inference.estimator import FlowEstimator


class ClipInference:
    """Estimates what is to be written for each pair of a clip.

    The `past_flow` that a model such as MEMFOF gives for the next pair is this pair's backward
    flow. So that pair is run early, and its outputs are kept for its own turn.
    """

    def __init__(self, estimator: FlowEstimator, kinds: Collection[str]) -> None:
        self._estimator, self._kinds = estimator, kinds
        self._run_early: dict[int, dict[str, np.ndarray]] = {}

    def __call__(self, pair: ClipPair, start: np.ndarray | None) -> dict[str, np.ndarray]:
        """Return a pair's "flow", and its "backward", "past" and "confidence" if they are needed.

        "past" is the flow from its first frame to the one before. If the model predicts its own
        error, that is among them as "own_error".
        """
        needs_more = pair.earlier or {*self._kinds} - {"flow", "warped"}
        if type(self._estimator) is not FlowEstimator and not needs_more:
            # A subclass may override this method.
            return {"flow": self._estimator.between(pair.first.pixels, pair.second.pixels, start)}
        outputs = self._run_early.get(pair.first.number) or self._estimator.outputs(
            pair.pixels, start
        )
        self._run_early = {}
        return self._results(pair, outputs)

    def batch(self, pairs: Sequence[ClipPair]) -> list[dict[str, np.ndarray]]:
        """Return what a call does for each pair, from one batch."""
        outputs = self._estimator.batch_outputs([pair.pixels for pair in pairs])
        return [*map(self._results, pairs, outputs)]

    def _results(self, pair: ClipPair, outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        backward = cache(partial(self._backward_flow, pair, outputs))
        results = {"flow": outputs["flow"]}
        error, size = outputs.get(EXPECTED_ERROR), outputs["flow"].shape[1:]
        if error is not None and error.shape in (size, (1, *size)):
            results["own_error"] = error.reshape(size)
        if "backward" in self._kinds or "occlusion" in self._kinds:
            results["backward"] = backward()
        if "confidence" in self._kinds:
            results["confidence"] = self._estimator.expected_error(outputs, backward)
        if "past" in self._kinds:
            results["past"] = self._past_flow(pair, outputs)
        return results

    def _past_flow(self, pair: ClipPair, outputs: dict[str, np.ndarray]) -> np.ndarray:
        if pair.previous is None:
            return np.zeros_like(outputs["flow"])
        given = self._estimator.other_flow(outputs, "past_flow")
        if given is None or not pair.earlier:
            return self._estimator.between(pair.first.pixels, pair.previous.pixels)
        return given

    def _backward_flow(self, pair: ClipPair, outputs: dict[str, np.ndarray]) -> np.ndarray:
        if pair.following and self._estimator.other_flow(outputs, "past_flow") is not None:
            following = self._estimator.outputs(pair.following.pixels)
            self._run_early = {pair.following.first.number: following}
            return following["past_flow"]
        return self._estimator.backward_flow(outputs, pair.first.pixels, pair.second.pixels)
