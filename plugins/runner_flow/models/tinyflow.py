"""A small coarse-to-fine model in which matching does most of the work, so that it learns fast."""

import os
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner import Pretrained, UserError, between
from runner_flow.models.tinyflow_full import FullDesign
from runner_flow.models.tinyflow_parts import layer
from runner_flow.ops import correlate, warp
from runner_flow.ops.matching import unit_length
from runner_flow.predictions import Predictions

_FINEST_STRIDE = 4
_RADIUS = 3
_FEATURES = 32
_CONTEXT = 16
_FROM_SCENES = Pretrained(
    url=Path(__file__).parents[1] / "weights" / "tinyflow-scenes.pth",
    sha256="3479bcbd5bd6dfdf3e05c257d2ac33ce5b263320a4786b046b37381d2edb9760",
    licence="MIT, like the code",
    settings={"model_design": "full"},
)


class TinyFlow(nn.Module):
    """A small coarse-to-fine model. With --pretrained it gives real flow, and needs no download.

    Args:
        levels: The pyramid's height, from stride 4. Each level doubles the reach of local matching,
            which is about 24 pixels with two.
        rgb_max: What colours are divided by.
        design: The basic one learns in minutes on a laptop: one encoder and one refiner serve an
            image pyramid. The full one also matches globally and to fractions of a pixel, and is
            what --pretrained loads.
        passes: How often the full design polishes its finest level. 3 is a little more accurate.
    """

    pretrained: ClassVar = {"scenes": _FROM_SCENES}
    design = "basic"

    def __init__(
        self,
        levels: Annotated[int, between(1, 7)] = 4,
        rgb_max: float = 255.0,
        design: Literal["basic", "full"] = "basic",
        passes: Annotated[int, between(1, 16)] = 2,
    ) -> None:
        super().__init__()
        self.levels = levels
        self.rgb_max = rgb_max
        self.size_multiple = _FINEST_STRIDE * 2 ** (levels - 1)
        self.design = design
        if design == "full":
            self.full = FullDesign(levels, rgb_max, passes)
            self.size_multiple = max(self.size_multiple, 16)
            return
        self.encoder = nn.Sequential(
            layer(3, 16, stride=2),
            layer(16, 32, stride=2),
            layer(32, 32),
            nn.Conv2d(32, _FEATURES + _CONTEXT, 1),
        )
        self.match_sharpness = nn.Parameter(torch.tensor(2.5))  # a logarithm
        window = (2 * _RADIUS + 1) ** 2
        correction = nn.Conv2d(32, 3, 3, padding=1)
        nn.init.zeros_(correction.weight)
        self.refiner = nn.Sequential(
            nn.Conv2d(window + _CONTEXT + 5, 48, 1),
            nn.LeakyReLU(0.1, inplace=True),
            layer(48, 48),
            layer(48, 32, dilation=2),
            layer(32, 32, dilation=4),
            correction,
        )

    def forward(self, frames: Tensor, start: Tensor | None = None) -> Tensor | Predictions:
        if frames.device.type == "mps":
            _check_mps(self.training)
        if self.design == "full":
            predictions: Predictions = self.full(frames, start)
            return predictions if self.training else predictions[0]
        centred = frames - frames.mean(dim=(2, 3, 4), keepdim=True)
        pyramid = [torch.cat((centred * (4 / self.rgb_max)).unbind(2))]  # both frames, one batch
        while len(pyramid) < self.levels:
            pyramid.append(F.avg_pool2d(pyramid[-1], 2))

        pairs = frames.shape[0]  # len() would fix the batch size of an exported model
        flows: list[Tensor] = []  # each in cells of its own level
        for images in reversed(pyramid):
            features = self.encoder(images.contiguous(memory_format=torch.channels_last))
            if flows:
                flow = 2 * F.interpolate(flows[-1], scale_factor=2, mode="bilinear")
            elif start is not None:
                flow = F.avg_pool2d(start, self.size_multiple) / self.size_multiple
            else:
                flow = features.new_zeros(pairs, 2, *features.shape[-2:])
            flows.append(self._refine(flow, features[:pairs], features[pairs:]))

        in_pixels = [flow * (_FINEST_STRIDE * 2**level) for level, flow in enumerate(flows[::-1])]
        predictions = Predictions(in_pixels)
        return predictions if self.training else predictions.final(*frames.shape[-2:])

    def _refine(self, flow: Tensor, first: Tensor, second: Tensor) -> Tensor:
        here = unit_length(first[:, :_FEATURES])
        there = unit_length(warp(second[:, :_FEATURES], flow.detach()))
        similarity = correlate(here, there, _RADIUS) * _FEATURES  # cosines
        # Neighbours mostly move alike, so their votes are pooled before the best shift is taken.
        pooled = F.avg_pool2d(F.pad(similarity, (1, 1, 1, 1)), 3, stride=1)
        belief = (pooled * self.match_sharpness.exp()).softmax(dim=1)
        steps = torch.arange(-_RADIUS, _RADIUS + 1, device=flow.device, dtype=belief.dtype)
        shifts = torch.cartesian_prod(steps, steps).flip(1)  # (dx, dy), with dy the slower
        shift = torch.einsum("bkhw,kc->bchw", belief, shifts)
        # Only the flow's local differences go in: its size would tie the refiner to a level.
        relief = flow - F.avg_pool2d(flow, 5, stride=1, padding=2, count_include_pad=False)
        confidence = belief.amax(dim=1, keepdim=True)
        evidence = torch.cat([similarity, first[:, _FEATURES:], shift, relief, confidence], dim=1)
        correction, trust = self.refiner(evidence).split([2, 1], dim=1)
        return flow + correction + trust.sigmoid() * shift


def _check_mps(trains: bool) -> None:
    """Older versions lack parts of `grid_sample` on Apple's GPU."""
    has_backward = not trains or os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK") == "1"
    needed = "2.11" if has_backward else "2.13"
    if torch.__version__ < needed:  # torch's version compares by number
        raise UserError(
            f"TinyFlow needs torch {needed} to {'train' if trains else 'run'} on MPS, and this is "
            f"{torch.__version__}; upgrade it, or add --devices cpu"
        )
