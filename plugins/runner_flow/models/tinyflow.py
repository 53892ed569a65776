"""TinyFlow: a small coarse-to-fine flow model that trains quickly, by explicit matching.

This file has the "basic" design. The others are in `tinyflow_full.py` and `tinyflow_video.py`.
"""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner import Pretrained, UserError, between
from runner_flow.models.tinyflow_full import FullDesign, conv_block
from runner_flow.models.tinyflow_video import VideoDesign
from runner_flow.ops import correlate, warp
from runner_flow.ops.cpu_fastpath import is_unmodified
from runner_flow.ops.matching import l2_normalise
from runner_flow.predictions import Predictions

_FINEST_STRIDE = 4
_RADIUS = 3
_MATCH_CHANNELS = 32
_CONTEXT_CHANNELS = 16


def _packaged(name: str, design: str, sha256: str) -> Pretrained:
    return Pretrained(
        url=Path(__file__).parents[1] / "weights" / f"tinyflow-{name}.pth",
        sha256=sha256,
        licence="MIT, like the code",
        trained_on=("SyntheticFlow", "GB82 photos as textures"),
        settings={"model_design": design},
    )


_WEIGHTS = {
    "video": _packaged(
        "video", "video", "a48eeb714bb9b9f47ef9fa8248872cb085a0bc3828c40b0cac164629a5abfbff"
    ),
    "scenes": _packaged(
        "scenes", "full", "3479bcbd5bd6dfdf3e05c257d2ac33ce5b263320a4786b046b37381d2edb9760"
    ),
}


class TinyFlow(nn.Module):
    """A small coarse-to-fine model. Its --pretrained weights are bundled, and need no download.

    Args:
        levels: The number of pyramid levels, from stride 4. Each level doubles the range of local
            matching, which is about 24 pixels with two levels. The video design has at least four,
            and adds more for larger frames.
        rgb_max: The maximum pixel value. Frames are divided by it.
        design: "basic" shares one encoder and one refiner across an image pyramid, and trains in
            minutes on a laptop. "full" adds global matching and subpixel refinement. "video" adds a
            confidence and keeps flat surfaces still, and is what --pretrained loads.
        passes: The number of refinement passes at the finest level of the full and video designs.
    """

    pretrained: ClassVar = _WEIGHTS
    design = "basic"
    #: Its correlation is padded to whole blocks, and large frames get more levels.
    supports_dynamic_size = False

    def __init__(
        self,
        levels: Annotated[int, between(1, 7)] = 4,
        rgb_max: float = 255.0,
        design: Literal["basic", "full", "video"] = "basic",
        passes: Annotated[int, between(1, 16)] = 2,
    ) -> None:
        super().__init__()
        self.levels = levels
        self.rgb_max = rgb_max
        self.size_multiple = _FINEST_STRIDE * 2 ** (levels - 1)
        self.design = design
        if design == "video":
            # It has the full design's name, so that --part_weights can load that one's layers.
            self.full: FullDesign = VideoDesign(levels, rgb_max, passes)
            self.size_multiple = 32
            return
        if design == "full":
            self.full = FullDesign(levels, rgb_max, passes)
            self.size_multiple = max(self.size_multiple, 16)
            return
        self.encoder = nn.Sequential(
            conv_block(3, 16, stride=2),
            conv_block(16, 32, stride=2),
            conv_block(32, 32),
            nn.Conv2d(32, _MATCH_CHANNELS + _CONTEXT_CHANNELS, 1),
        )
        self.match_sharpness = nn.Parameter(torch.tensor(2.5))  # the log of the logit scale
        window = (2 * _RADIUS + 1) ** 2
        correction = nn.Conv2d(32, 3, 3, padding=1)
        nn.init.zeros_(correction.weight)
        self.refiner = nn.Sequential(
            nn.Conv2d(window + _CONTEXT_CHANNELS + 5, 48, 1),
            nn.LeakyReLU(0.1, inplace=True),
            conv_block(48, 48),
            conv_block(48, 32, dilation=2),
            conv_block(32, 32, dilation=4),
            correction,
        )

    def forward(
        self, frames: Tensor, start: Tensor | None = None, with_expected_error: bool = False
    ) -> Any:
        """Return the flow, or in training the flows of all levels.

        Args:
            frames: B×3×2×H×W pairs of frames.
            start: An initial flow.
            with_expected_error: The video design then returns a dict of the `flow` and its
                `expected_error` in pixels, or in training the `mixtures` for `RobustLoss`.
        """
        if frames.device.type == "mps":
            _check_mps(self.training)
        if self.design == "video":
            outputs = self.full(frames, start)
            return outputs if with_expected_error else outputs["flow"]
        if self.design == "full":
            predictions: Predictions = self.full(frames, start)
            return predictions if self.training else predictions[0]
        centred = frames - frames.mean(dim=(2, 3, 4), keepdim=True)
        pyramid = [torch.cat((centred * (4 / self.rgb_max)).unbind(2))]  # both frames, one batch
        while len(pyramid) < self.levels:
            pyramid.append(F.avg_pool2d(pyramid[-1], 2))

        batch = frames.shape[0]  # len() would fix the batch size of an exported model
        flows: list[Tensor] = []  # Each flow is in pixels of its own feature map.
        for images in reversed(pyramid):
            features = self.encoder(images.contiguous(memory_format=torch.channels_last))
            if flows:
                flow = 2 * F.interpolate(flows[-1], scale_factor=2, mode="bilinear")
            elif start is not None:
                flow = F.avg_pool2d(start, self.size_multiple) / self.size_multiple
            else:
                flow = features.new_zeros(batch, 2, *features.shape[-2:])
            flows.append(self._refine(flow, features[:batch], features[batch:]))

        in_pixels = [flow * (_FINEST_STRIDE * 2**level) for level, flow in enumerate(flows[::-1])]
        predictions = Predictions(in_pixels)
        return predictions if self.training else predictions.final(*frames.shape[-2:])

    def remembering_frames(self) -> AbstractContextManager[None]:
        """Return a context in which the video design encodes each frame of a video only once."""
        if self.design == "video":
            return cast(VideoDesign, self.full).remembering_frames()
        return nullcontext()

    @property
    def is_thread_safe(self) -> bool:
        """Whether threads may call it at once. A subclass or a hook may count on their order."""
        return is_unmodified(self) and self._compiled_call_impl is None

    @staticmethod
    def pretrained_for(flags: Mapping[str, Any]) -> Mapping[str, Pretrained]:
        """Return the packaged weights. The full design has only those named `scenes`."""
        return {"scenes": _WEIGHTS["scenes"]} if flags.get("design") == "full" else _WEIGHTS

    def _refine(self, flow: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """Update one level's flow by local matching between the two frames' features."""
        descriptors = l2_normalise(first[:, :_MATCH_CHANNELS])
        warped = l2_normalise(warp(second[:, :_MATCH_CHANNELS], flow.detach()))
        similarity = correlate(descriptors, warped, _RADIUS) * _MATCH_CHANNELS  # cosines
        # Neighbouring cells mostly move alike, so similarities are pooled before the soft argmax.
        pooled = F.avg_pool2d(F.pad(similarity, (1, 1, 1, 1)), 3, stride=1)
        probabilities = (pooled * self.match_sharpness.exp()).softmax(dim=1)
        steps = torch.arange(-_RADIUS, _RADIUS + 1, device=flow.device, dtype=probabilities.dtype)
        offsets = torch.cartesian_prod(steps, steps).flip(1)  # (dx, dy); dy is the slower index
        shift = torch.einsum("bkhw,kc->bchw", probabilities, offsets)
        # The refiner sees only local flow differences: absolute flow would tie it to one level.
        local_flow = flow - F.avg_pool2d(flow, 5, stride=1, padding=2, count_include_pad=False)
        confidence = probabilities.amax(dim=1, keepdim=True)
        context = first[:, _MATCH_CHANNELS:]
        cues = torch.cat([similarity, context, shift, local_flow, confidence], dim=1)
        correction, gate = self.refiner(cues).split([2, 1], dim=1)
        return flow + correction + gate.sigmoid() * shift


def _check_mps(training: bool) -> None:
    """Raise a UserError if this torch lacks the parts of `grid_sample` needed on Apple's GPU."""
    has_backward = not training or os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK") == "1"
    needed = "2.11" if has_backward else "2.13"
    if torch.__version__ < needed:  # torch's version string compares numerically
        action = "train" if training else "run"
        raise UserError(
            f"TinyFlow needs torch {needed} to {action} on MPS, and this is "
            f"{torch.__version__}; upgrade it, or add --devices cpu"
        )
