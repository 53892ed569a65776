"""The flow between two frames, for Python programs and for `runner flow`."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from runner import UserError, load_predictor, signature_of
from runner_flow.formats.arrays import as_frame
from runner_flow.inference.pipeline import InferencePipeline
from runner_flow.models import RAFTSmall

_TELLING_THE_MODEL = ("model", "weights", "resume", "config")


class FlowEstimator:
    """Loads a model once, for any number of pairs.

    Args:
        quiet: Whether to keep from saying what is loaded.
        flags: The command's, such as `weights`, `model`, `inference_scale` and `devices`.
    """

    def __init__(self, *, quiet: bool = True, **flags: Any) -> None:
        if not any(flag in flags for flag in _TELLING_THE_MODEL):
            flags["model"] = _usual_model(flags)
        self.predictor = load_predictor(quiet=quiet, **flags)
        pipeline = getattr(self.predictor.task, "inference", None)
        if not isinstance(pipeline, InferencePipeline):
            raise UserError(f"{self.predictor.settings['model']} is not a model of optical flow")
        self._pipeline = pipeline
        self._pipeline.budget = self._pipeline.budget or "auto"
        self.can_start_warm = "start" in signature_of(self.predictor.model.forward).parameters

    def __call__(self, first: Any, second: Any, white: float | None = None) -> np.ndarray:
        """2×H×W float32 in pixels, u (right) then v (down), from `first` to `second`.

        Args:
            first: A path, a Pillow image, or an RGB array or tensor of H×W×3, 3×H×W or H×W.
            second: Another, of the same size.
            white: The value of full brightness. Floats from 0 to 1 need `white=1`.
        """
        if white is not None and not 0 < white < math.inf:
            raise UserError(f"white is a number above 0, not {white}")
        frames = as_frame(first, white), as_frame(second, white)
        if frames[0].shape != frames[1].shape:
            sizes = " and ".join(f"{frame.shape[1]}×{frame.shape[2]}" for frame in frames)
            raise UserError(f"the frames' sizes differ: {sizes} (height×width)")
        return self.between(*frames)

    def tile_for(self, size: tuple[int, int]) -> tuple[int, int] | None:
        """None if frames of this size fit whole. If they cannot fit at all, they are refused."""
        return self._pipeline.plan(self.predictor.model, 1, size, self.predictor.device).tile

    def remembering_frames(self) -> AbstractContextManager[None]:
        """Around the pairs of a clip, for a model that can keep what it has made of a frame."""
        remembering = getattr(self.predictor.model, "remembering_frames", nullcontext)
        return remembering()

    def between(
        self, first: np.ndarray, second: np.ndarray, start: np.ndarray | None = None
    ) -> np.ndarray:
        """For 3×H×W frames from 0 to 255, with a first guess if the model `can_start_warm`."""
        frames = torch.from_numpy(np.stack([first, second], axis=1))[None].float().contiguous()
        inputs = frames if start is None else (frames, torch.from_numpy(start)[None])
        flow: np.ndarray = self.predictor(inputs)[0].contiguous().numpy()
        return flow


def _usual_model(flags: dict[str, Any]) -> str:
    """TinyFlow, unless the flags can only be meant for RAFTSmall."""
    names_theirs = "".join(flags.get("pretrained_name") or ()) in RAFTSmall.pretrained  # or words
    is_raft = names_theirs or "model_iterations" in flags or "part_weights" in flags
    return "RAFTSmall" if is_raft else "TinyFlow"


def estimate_flow(first: Any, second: Any, white: float | None = None, **flags: Any) -> np.ndarray:
    """`FlowEstimator(**flags)(first, second, white)`: the flow that `runner flow` writes."""
    return FlowEstimator(**flags)(first, second, white)
