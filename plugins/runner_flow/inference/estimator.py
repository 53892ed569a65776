"""`FlowEstimator`: the flow between two frames, for Python programs and for `runner flow`."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch

from runner import (
    Batch,
    ImageReader,
    Predictor,
    UserError,
    VisionTask,
    hooks_of,
    load_predictor,
    signature_of,
)
from runner_flow.confidence import EXPECTED_ERROR, expected_error_in, forward_backward_error
from runner_flow.earlier_frames import earlier_frames_of
from runner_flow.formats.arrays import as_frames
from runner_flow.hooks import FlowModelHooks
from runner_flow.inference.pipeline import InferencePipeline
from runner_flow.models import RAFTSmall

_MODEL_FLAGS = ("model", "weights", "resume", "config")


class FlowEstimator:
    """Loads a flow model once, and then estimates the flow of any number of frame pairs.

    With every model, identical frames give exactly zero flow.

    Args:
        quiet: Do not print which model and weights are loaded.
        flags: Command-line flags, such as `weights`, `model`, `inference_scale` and `devices`.
    """

    def __init__(self, *, quiet: bool = True, **flags: Any) -> None:
        if not any(flag in flags for flag in _MODEL_FLAGS):
            flags["model"] = _default_model(flags)
        #: The `runner.Predictor` that runs the model.
        self.predictor = load_predictor(quiet=quiet, **flags)
        pipeline = getattr(self.predictor.task, "inference", None)
        if not isinstance(pipeline, InferencePipeline):
            raise UserError(f"{self.predictor.settings['model']} is not an optical flow model")
        self._pipeline = pipeline
        self._pipeline.budget = self._pipeline.budget or "auto"
        parameters = signature_of(self.predictor.model.forward).parameters
        #: Whether the model takes an initial flow.
        self.supports_warm_start = "start" in parameters
        #: How many frames before a pair the model can use.
        self.earlier_frames = earlier_frames_of(self.predictor.model)
        #: The `runner.ImageReader` for `intensity_range` and `channel`.
        self.reader = _reader_for_new_footage(self.predictor)

    def __call__(
        self, first: Any, second: Any, white: float | None = None, earlier: Sequence[Any] = ()
    ) -> np.ndarray:
        """Return the flow from `first` to `second`: 2×H×W float32 in pixels, u (right), v (down).

        Args:
            first: A path, a Pillow image, or an RGB array or tensor of H×W×3, 3×H×W or H×W.
            second: The second frame, of the same size.
            white: The value of full brightness. Floats from 0 to 1 need `white=1`.
            earlier: A list of the frames before `first`, oldest first, for a model such as MEMFOF.
        """
        frames = self._read_frames(first, second, white, earlier)
        return self.between(*frames) if len(frames) == 2 else self.outputs(frames)["flow"]

    def with_confidence(
        self, first: Any, second: Any, white: float | None = None, earlier: Sequence[Any] = ()
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the flow as a call does, and its expected error in pixels as H×W float32.

        A model without a confidence of its own is also run backward, to derive one.
        """
        frames = self._read_frames(first, second, white, earlier)
        outputs = self.outputs(frames)
        error = self.expected_error(outputs, partial(self.backward_flow, outputs, *frames[-2:]))
        return outputs["flow"], error

    def _read_frames(
        self, first: Any, second: Any, white: float | None, earlier: Sequence[Any]
    ) -> list[np.ndarray]:
        if white is not None and not 0 < white < math.inf:
            raise UserError(f"white must be a number above 0, not {white}")
        if not isinstance(earlier, list | tuple | deque):
            raise UserError("earlier must be a list of frames, even if there is only one")
        used = list(earlier)[max(len(earlier) - self.earlier_frames, 0) :]
        return as_frames([*used, first, second], white, self.reader)

    def tile_size(self, size: tuple[int, int]) -> tuple[int, int] | None:
        """Return the tile size for frames of this size, or None if they need no tiling.

        Raises UserError if even the smallest tiles exceed the memory budget.
        """
        return self._pipeline.plan(self.predictor.model, 1, size, self.predictor.device).tile

    def max_pairs_at_once(self, size: tuple[int, int]) -> int:
        """Return how many pairs of this size fit into the memory budget together, or else 1."""
        return self._pipeline.max_batch_size(self.predictor.model, size, self.predictor.device)

    def cache_features(self) -> AbstractContextManager[None]:
        """Return a context in which the model may reuse a frame's features for the next pair."""
        return hooks_of(self.predictor.model, FlowModelHooks).remembering_frames()

    def estimate(
        self, first: np.ndarray, second: np.ndarray, start: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the flow between two 3×H×W arrays from 0 to 255, without checking them.

        `start` is an initial flow, which needs `supports_warm_start`.
        """
        frames = _stack([(first, second)], self.predictor.device)
        inputs = frames if start is None else (frames, torch.from_numpy(start)[None])
        flow: np.ndarray = self.predictor(inputs)[0].contiguous().numpy()
        return np.zeros_like(flow) if np.array_equal(first, second) else flow

    def outputs(
        self, frames: Sequence[np.ndarray], start: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Return the `flow` between the last two 3×H×W frames, and the model's other outputs."""
        return self._run([frames], start, pin_memory=False)[0]

    def batch_outputs(self, pairs: Sequence[Sequence[np.ndarray]]) -> list[dict[str, np.ndarray]]:
        """Return the `outputs` of several pairs of one size, which run as one batch.

        From a GPU they come in pinned memory, so copy what you keep for long.
        """
        return self._run(pairs, None, pin_memory=True)

    def _run(
        self, pairs: Sequence[Sequence[np.ndarray]], start: np.ndarray | None, pin_memory: bool
    ) -> list[dict[str, np.ndarray]]:
        stacked = _stack(pairs, self.predictor.device)
        inputs = stacked if start is None else (stacked, torch.tensor(start)[None])
        batch = Batch(inputs, None, {}, [*range(len(pairs))])
        results = self.predictor.batch_results(batch, pin_memory)
        for frames, outputs in zip(pairs, results, strict=True):
            if np.array_equal(frames[-2], frames[-1]):
                exact = outputs.keys() & {"flow", "backward_flow", EXPECTED_ERROR}
                outputs |= {name: np.zeros_like(outputs[name]) for name in exact}
        return results

    def backward_flow(
        self, outputs: Mapping[str, np.ndarray], first: np.ndarray, second: np.ndarray
    ) -> np.ndarray:
        """Return the flow from `second` to `first`: that in the pair's `outputs`, or a new one."""
        given = self.other_flow(outputs, "backward_flow")
        return self.between(second, first) if given is None else given

    def other_flow(self, outputs: Mapping[str, np.ndarray], name: str) -> np.ndarray | None:
        """Return a second flow among a pair's `outputs`, or None if there is none in pixels."""
        flow: np.ndarray | None = self._pipeline.call.other_flow(outputs, name, outputs["flow"])
        return flow

    def expected_error(
        self, outputs: Mapping[str, np.ndarray], backward_flow: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """Return the H×W expected error in a pair's `outputs`, or one from the backward flow."""
        flow = torch.from_numpy(outputs["flow"])[None]
        error = expected_error_in({n: torch.as_tensor(v)[None] for n, v in outputs.items()}, flow)
        if error is None:
            error = forward_backward_error(flow, torch.from_numpy(backward_flow())[None])
        return error[0, 0].float().contiguous().numpy()

    # --- Old names
    # Internal code calls the old names, so that a subclass may override either name.

    def between(
        self, first: np.ndarray, second: np.ndarray, start: np.ndarray | None = None
    ) -> np.ndarray:
        """Alias of `estimate`, under its old name: return the flow between two frames."""
        return self.estimate(first, second, start)

    def tile_for(self, size: tuple[int, int]) -> tuple[int, int] | None:
        """Alias of `tile_size`, under its old name: return the tile size for frames of `size`."""
        return self.tile_size(size)

    def remembering_frames(self) -> AbstractContextManager[None]:
        """Alias of `cache_features`, under its old name: reuse frame features between pairs."""
        return self.cache_features()

    @property
    def can_start_warm(self) -> bool:
        """Alias of `supports_warm_start`: whether the model takes an initial flow."""
        return self.supports_warm_start

    @can_start_warm.setter
    def can_start_warm(self, value: bool) -> None:
        self.supports_warm_start = value


def _reader_for_new_footage(predictor: Predictor) -> ImageReader:
    """Return the task's reader. A range that was measured in training is measured again."""
    task = predictor.task
    if not isinstance(task, VisionTask):
        return ImageReader()
    if not isinstance(task.requested_reader.intensity_range, tuple):
        return task.requested_reader
    predictor.prepare_task()
    return task.image_reader


def _stack(pairs: Sequence[Sequence[np.ndarray]], device: torch.device) -> torch.Tensor:
    """Stack each pair's 3×H×W frames as B×3×T×H×W float32 on the device."""
    is_gpu = device.type == "cuda"
    # Bytes are a quarter as much to send to a GPU.
    as_bytes = is_gpu and all(frame.dtype == np.uint8 for frames in pairs for frame in frames)
    shape = (len(pairs), 3, len(pairs[0]), *pairs[0][0].shape[1:])
    dtype = torch.uint8 if as_bytes else torch.float32
    stacked = torch.empty(shape, dtype=dtype, pin_memory=is_gpu)
    for frames, row in zip(pairs, stacked.numpy(), strict=True):
        np.stack(frames, axis=1, out=row)
    return stacked.to(device, non_blocking=is_gpu).float()


def uses_packaged_weights(flags: dict[str, Any]) -> bool:
    """Tell whether the flags mean TinyFlow with its default weights, whichever those are."""
    choosing = {"weights", "resume", "config", "part_weights", "pretrained_name", "model_design"}
    model = flags.get("model") or _default_model(flags)
    return model.lower() == "tinyflow" and choosing.isdisjoint(flags)


def _default_model(flags: dict[str, Any]) -> str:
    """Return TinyFlow, unless the flags only make sense for RAFTSmall."""
    # From the command line, the value arrives as a list of words.
    has_raft_weights = "".join(flags.get("pretrained_name") or ()) in RAFTSmall.pretrained
    is_raft = has_raft_weights or "model_iterations" in flags or "part_weights" in flags
    return "RAFTSmall" if is_raft else "TinyFlow"


def estimate_flow(first: Any, second: Any, white: float | None = None, **flags: Any) -> np.ndarray:
    """Load a model and return the flow between two frames, as `runner flow` would write it.

    Shorthand for `FlowEstimator(**flags)(first, second, white)`.
    """
    return FlowEstimator(**flags)(first, second, white)
