"""TinyFlow's "video" design: the full design, which also knows where its matches are guesses.

On a flat, noisy or compressed surface, any motion matches about as well as any other. So after
strides 16 and 8, a selector rates the flow, and may replace it by a simpler explanation. The terms
and units are those of `tinyflow_full.py`.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner_flow.confidence import EXPECTED_ERROR
from runner_flow.mixture import SUBPIXEL_SCALE, expected_error
from runner_flow.models.frame_cache import FrameCacheMixin
from runner_flow.models.tinyflow_full import (
    COARSE_CHANNELS,
    FINE_CHANNELS,
    FullDesign,
    conv_block,
    no_autocast,
    squash,
    tanh,
)
from runner_flow.ops.cpu_fastpath import is_cpu_inference
from runner_flow.ops.matching import FeaturePair
from runner_flow.ops.patch_errors import PatchErrors
from runner_flow.ops.propagation import agreement, borrow_flow, dominant_motion
from runner_flow.predictions import Predictions

#: Frames get a fifth and a sixth level if their longer side is above these lengths.
_LONGER_SIDES = (1280, 2560)
_CHANNELS, _CANDIDATES = 32, 3
#: The mean length of a vector of two Laplace components, in units of their scale.
_LENGTH_PER_SCALE = 1.62


@dataclass
class _Estimate:
    """One of the network's flows, in cells of `stride` pixels, and its error's mixture if any."""

    flow: Tensor
    stride: int
    mixture: Tensor | None = None


class _EncodedFrame(NamedTuple):
    """A frame's features at four strides, and its centred grey image at half the size."""

    features_4: Tensor
    features_8: Tensor
    features_16: Tensor
    features_32: Tensor
    grey: Tensor
    #: The factor that gives the frame a variance of about 1.
    gain: Tensor


class VideoDesign(FrameCacheMixin, FullDesign):
    """TinyFlow's "video" network. It has at least `levels` levels, and more for large frames."""

    def __init__(self, levels: int, rgb_max: float, passes: int) -> None:
        super().__init__(levels, rgb_max, passes)
        self.coarse_selector = Selector(COARSE_CHANNELS, stride=16, borrows=True)
        self.fine_selector = Selector(FINE_CHANNELS, stride=8, borrows=False)

    def forward(self, frames: Tensor, start: Tensor | None) -> dict[str, Any]:  # type: ignore[override]
        """Return the `flow` and its `expected_error`, or in training all flows and `mixtures`."""
        first, second = (self.encode_frame(self._encode, frame) for frame in frames.unbind(2))
        features_8 = torch.cat([first.features_8, second.features_8])
        features_16 = torch.cat([first.features_16, second.features_16])
        pyramid = [torch.cat([first.features_32, second.features_32])]
        levels = max(self.levels, 4 + sum(max(frames.shape[-2:]) > n for n in _LONGER_SIDES))
        for level in range(1, levels - 3):
            pyramid.append(self.coarser(F.avg_pool2d(features_16, 2**level, ceil_mode=True)))
        # The grey images share one gain, because their pixels are compared directly.
        gain = (first.gain + second.gain) / 2
        grey = torch.cat([first.grey * gain, second.grey * gain])
        flows: list[_Estimate] = []
        hidden, global_match = self._search(pyramid, start, grey, flows)

        # Matching all pairs of cells again at stride 16 would cost much, and is no more accurate.
        flow, hidden = self.searcher.upsample(flows[-1].flow, hidden)
        pair, upsampled = self.searcher.feature_pair(features_16), _upsample_match(*global_match)
        refined, hidden = self.searcher(features_16, pair, upsampled, flow, hidden, self.passes[1])
        flows += [_Estimate(each, 16) for each in (flow, *refined)]
        flow, hidden, flows[-1].mixture, mixture = self.coarse_selector(
            refined[-1], hidden, first.features_16, pair, _halve(grey)
        )
        flows.append(_Estimate(flow, 16, mixture))

        flow, hidden = self.polisher.upsample(flow, hidden)
        pair = self.polisher.feature_pair(features_8)
        with no_autocast(flow):
            solver = self.polisher.precompute(pair, grey)
        refined, hidden = self.polisher(features_8, pair, solver, flow, hidden, self.passes[0])
        flows += [_Estimate(each, 8) for each in (flow, *refined)]
        flow, hidden, flows[-1].mixture, mixture = self.fine_selector(
            refined[-1], hidden, first.features_8, pair, grey
        )

        if self.training:
            # The last mixture is scored on the upsampled flow, so that it knows about edges too.
            full_size = self.to_full_size(flow, hidden, first.features_4)
            flows = [_Estimate(full_size, 1, mixture), _Estimate(flow, 8), *reversed(flows)]
            return {
                "flow": Predictions([e.flow for e in flows], [e.stride for e in flows]),
                "mixtures": {n: e.mixture for n, e in enumerate(flows) if e.mixture is not None},
            }
        differs = _differs(frames)
        error = _LENGTH_PER_SCALE * expected_error(mixture, SUBPIXEL_SCALE) * differs
        return {
            "flow": self.to_full_size(flow.where(differs, 0), hidden, first.features_4),
            EXPECTED_ERROR: F.interpolate(error, scale_factor=8, mode="bilinear"),
        }

    def _search(
        self, pyramid: list[Tensor], start: Tensor | None, grey: Tensor, flows: list[_Estimate]
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Match from the coarsest level down to stride 32, and append each flow to `flows`.

        `pyramid` has the features from stride 32 up. Returns the hidden state and the global match
        at stride 32.
        """
        hidden = None
        for level in reversed(range(len(pyramid))):
            features, stride = pyramid[level], 32 * 2**level
            height, width = features.shape[-2:]
            if hidden is not None:
                flow, hidden = self.searcher.upsample(flows[-1].flow, hidden)
                flow, hidden = flow[..., :height, :width], hidden[..., :height, :width]
                flows.append(_Estimate(flow, stride))
            elif start is not None:
                flow = F.avg_pool2d(start.float(), stride, ceil_mode=True) / stride
            else:
                flow = grey.new_zeros(features.shape[0] // 2, 2, height, width)
            pair = self.searcher.feature_pair(features)
            with no_autocast(flow):
                match = self.searcher.precompute(pair, grey)
            refined, hidden = self.searcher(features, pair, match, flow, hidden, self.passes[2])
            flows += [_Estimate(each, stride) for each in refined]
        assert hidden is not None
        return hidden, match

    def _encode(self, frame: Tensor) -> _EncodedFrame:
        """Normalise and encode a B×3×H×W frame by itself, so that two pairs can share it."""
        image = frame.float()
        subsampled = image[..., ::8, ::8].contiguous()
        mean = subsampled.mean((2, 3), keepdim=True)
        variance = (subsampled - mean).square().mean((1, 2, 3), keepdim=True)
        gain = (variance + (self.rgb_max / 50) ** 2).rsqrt()
        standardised = torch.addcmul(-mean * gain, image, gain)
        red, green, blue = image.split(1, 1)
        grey = (_halve((red + green).add_(blue)) - mean.sum(1, keepdim=True)) / 3
        features_4 = self.to_4(standardised.to(frame.dtype, memory_format=torch.channels_last))
        features_8 = self.to_8(features_4)
        features_16 = self.to_16(features_8)
        features_32 = self.coarser(features_16)
        return _EncodedFrame(features_4, features_8, features_16, features_32, grey, gain)


class Selector(nn.Module):
    """Predicts the error of one level's flow, and blends the flow with simpler candidates.

    The first two candidates are zero motion, and the dominant affine motion of the sure cells.

    Args:
        channels: The number of channels of the level's features and hidden state.
        stride: The side of a cell in pixels.
        borrows: The third candidate is the flow of sure cells that are near and look alike.
            Otherwise it is a second affine motion, since the dominant one may be a large object's.
    """

    def __init__(self, channels: int, stride: int, borrows: bool) -> None:
        super().__init__()
        self.stride, self.borrows = stride, borrows
        self.read_flow = nn.Conv2d(channels + 4, _CHANNELS, 1)
        self.rate_before = _mixture_head()
        self.read_candidates = nn.Conv2d(5 * _CANDIDATES + (8 if borrows else 4), _CHANNELS, 1)
        self.surroundings = nn.Sequential(
            conv_block(_CHANNELS, _CHANNELS), conv_block(_CHANNELS, _CHANNELS, dilation=2)
        )
        self.whole_frame = nn.Conv2d(_CHANNELS, _CHANNELS, 1)
        self.local = conv_block(_CHANNELS, _CHANNELS)
        self.choose = nn.Conv2d(_CHANNELS, _CANDIDATES, 1)
        self.rate_after = _mixture_head()
        self.to_hidden = nn.Conv2d(_CHANNELS, channels, 1, bias=False)
        if borrows:
            self.appearance = nn.Conv2d(channels, 13, 1, bias=False)
            self.log_reach = nn.Parameter(torch.tensor(math.log(3)))
        with torch.no_grad():  # An untrained selector changes almost nothing.
            self.to_hidden.weight.zero_()
            self.choose.weight.mul_(0.1)
            assert self.choose.bias is not None
            self.choose.bias.fill_(-1)

    def forward(
        self, flow: Tensor, hidden: Tensor, features: Tensor, pair: FeaturePair, grey: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the new flow and hidden state, and the error's mixture before and after.

        `features` are frame 1's. The 2B `grey` images have 4×4 pixels for each cell.
        """
        matched = flow.detach()
        with no_autocast(flow):
            patches = PatchErrors(*grey.unflatten(0, (2, -1)))
            error, brightness = patches.after(pair.to_grid_units(matched))
            cues = [patches.texture / 4 + 1, error / 4 + 1, squash(4 * brightness)]
            cues.append(self._log_length(matched))
        state = self.read_flow(torch.cat([tanh(hidden), _as_input(cues, hidden)], 1))
        before = self.rate_before(F.leaky_relu(state, 0.1)).float().contiguous()
        appearance = self.appearance(features).float().contiguous() if self.borrows else None

        with no_autocast(flow):
            candidates, cues = self._propose(matched, before, appearance, pair, patches, error)
        state = F.leaky_relu(state + self.read_candidates(_as_input(cues, hidden)), 0.1)
        pooled = F.avg_pool2d(state, 4, ceil_mode=True)
        pooled = self.surroundings(pooled + self.whole_frame(pooled.mean((2, 3), keepdim=True)))
        state = state + F.interpolate(pooled, state.shape[-2:], mode="bilinear")
        state = state + self.local(state)

        # A hundredth of a wrong match can be a whole pixel, so the logits must grow large.
        logits = 4 * self.choose(state).float().contiguous()
        shares = F.pad(logits, (0, 0, 0, 0, 1, 0)).softmax(1)  # Index 0 is for `flow`.
        selected = (shares[:, :, None] * torch.stack([flow, *candidates], 1)).sum(1)
        after = self.rate_after(state).float().contiguous()
        return selected, hidden + self.to_hidden(state), before, after

    def _propose(
        self,
        flow: Tensor,
        mixture: Tensor,
        appearance: Tensor | None,
        pair: FeaturePair,
        patches: PatchErrors,
        flow_error: Tensor,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the candidate flows, and the features to choose by."""
        tolerance = 1 / 8  # in cells
        error_in_cells = expected_error(mixture.detach(), SUBPIXEL_SCALE) / self.stride
        weights = 1 / (1 + error_in_cells / tolerance)
        step = 16 // self.stride
        dominant = dominant_motion(flow, weights, tolerance, step)
        if appearance is not None:
            third = borrow_flow(flow, weights**4, appearance, self.log_reach.float().exp())
        else:
            unexplained = (1 - agreement(flow - dominant, 3 * tolerance)).square()
            third = dominant_motion(flow, weights * unexplained, tolerance, step)
        candidates = [torch.zeros_like(flow), dominant, third]

        fixed = [each.detach() for each in candidates]
        is_outside = squash(pair.overshoot(dominant).amax(1, keepdim=True))
        cues = [weights, is_outside, *map(self._log_length, fixed[1:])]
        errors = [patches.at_rest(), *(patches.after(pair.to_grid_units(c)) for c in fixed[1:])]
        for candidate, (error, brightness) in zip(fixed, errors, strict=True):
            distance = self._log_length(candidate - flow)
            cues += [distance, 4 * weights * (-2 * distance).exp(), squash(4 * brightness)]
            cues += [squash(2 * (error - flow_error)), squash(error - patches.texture)]
        if self.borrows:
            cues.append(2 * pair.similarities(torch.stack([flow, *fixed], 1)))
        return candidates, cues

    def _log_length(self, flow: Tensor) -> Tensor:
        """Return the vectors' lengths as a feature: about 0.5 for 1 px, and 2.5 for 100 px."""
        return (1 + 4 * self.stride**2 * flow.square().sum(1, keepdim=True)).log() / 4


def _mixture_head() -> nn.Conv2d:
    head = nn.Conv2d(_CHANNELS, 4, 1)
    with torch.no_grad():  # Both scales start inside their limits, where they have a gradient.
        head.weight.mul_(0.3)
        assert head.bias is not None
        head.bias.copy_(torch.tensor([0, 0, 2, -1]))
    return head


def _as_input(cues: list[Tensor], like: Tensor) -> Tensor:
    return torch.cat(cues, 1).to(like.dtype, memory_format=torch.channels_last)


def _upsample_match(flow: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    return F.interpolate(2 * flow, scale_factor=2), F.interpolate(4 * variance, scale_factor=2)


def _halve(images: Tensor) -> Tensor:
    """Average 2×2 pixels. On one channel, this is faster than `avg_pool2d`."""
    rows = images[:, :, ::2] + images[:, :, 1::2]
    return (rows[..., ::2] + rows[..., 1::2]) / 4


def _differs(frames: Tensor) -> Tensor:
    """Tell for each pair whether any pixel differs between its frames, as B×1×1×1."""
    if is_cpu_inference(frames):  # `equal` stops at the first difference.
        return torch.tensor([not torch.equal(*pair.unbind(1)) for pair in frames]).view(-1, 1, 1, 1)
    return (frames[:, :, 0] - frames[:, :, 1]).abs_().amax((1, 2, 3), keepdim=True) != 0
