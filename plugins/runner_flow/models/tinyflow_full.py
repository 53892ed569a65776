"""TinyFlow's "full" design, tuned for accuracy within a tenth of RAFTSmall's CPU time.

Matching operations propose flow updates, and the learned layers mostly choose among them. A cell is
one position of a feature map, and flow is measured in cells of its own pyramid level. Flow and all
matching are fp32, whatever the precision of the layers.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner_flow.ops.cpu_fastpath import is_cpu_inference
from runner_flow.ops.lucas_kanade import LucasKanade
from runner_flow.ops.matching import FeaturePair, LocalCorrelation
from runner_flow.predictions import Predictions

FINE_CHANNELS = 48
COARSE_CHANNELS = 80
_MATCH_CHANNELS = 32
_RADIUS = 3
#: The offsets (dx, dy) of the neighbours whose flow a cell tries as a candidate.
_NEIGHBOURS = ((-2, 0), (2, 0), (0, -2), (0, 2), (-4, -4), (4, -4), (-4, 4), (4, 4))


class FullDesign(nn.Module):
    """TinyFlow's "full" network: coarse-to-fine matching to stride 16, refinement at stride 8.

    Strides 16 and 8 are always used, so a `levels` below 3 acts as 3.
    """

    def __init__(self, levels: int, rgb_max: float, passes: int) -> None:
        super().__init__()
        self.levels = levels
        self.rgb_max = rgb_max
        self.passes = (passes, 1, 2)  # at stride 8, at stride 16, and at each coarser level
        self.to_4 = nn.Sequential(conv_block(3, 16, stride=2), conv_block(16, 32, stride=2))
        self.to_8 = _encoder_stage(32, FINE_CHANNELS)
        self.to_16 = _encoder_stage(FINE_CHANNELS, COARSE_CHANNELS)
        self.coarser = _encoder_stage(COARSE_CHANNELS, COARSE_CHANNELS)
        self.searcher = CoarseRefiner(COARSE_CHANNELS)
        self.polisher = FineRefiner(FINE_CHANNELS, COARSE_CHANNELS)
        # The final upsampling mask is predicted from the hidden state and these image features.
        self.edges = conv_block(32, 32, stride=2)
        self.shares = nn.Conv2d(FINE_CHANNELS + 32, 9 * 4**2, 1)

    def forward(self, frames: Tensor, start: Tensor | None) -> Predictions:
        batch = frames.shape[0]
        images, grey = self._standardise(frames)
        features_4 = self.to_4(images)
        pyramid = [self.to_8(features_4)]
        pyramid.append(self.to_16(pyramid[0]))
        if self.levels > 3:
            pyramid.append(self.coarser(pyramid[1]))
        # Further levels encode smaller images, because no stage is trained on its own output.
        while len(pyramid) < self.levels - 1:
            images = F.avg_pool2d(images, 2)
            pyramid.append(self.coarser(self.to_16(self.to_8(self.to_4(images)))))

        flows: list[Tensor] = []
        strides: list[int] = []
        hidden = None
        for level in reversed(range(len(pyramid))):
            features, stride = pyramid[level], 8 * 2**level
            refiner = self.polisher if level == 0 else self.searcher
            if hidden is not None:
                flow, hidden = refiner.upsample(flows[-1], hidden)
                flows.append(flow)
                strides.append(stride)
            elif start is not None:
                flow = F.avg_pool2d(start.float(), stride) / stride
            else:
                flow = grey.new_zeros(batch, 2, *features.shape[-2:])
            pair = refiner.feature_pair(features)
            with no_autocast(flow):
                precomputed = refiner.precompute(pair, grey)
            passes = self.passes[min(level, 2)]
            refined, hidden = refiner(features, pair, precomputed, flow, hidden, passes)
            flows += refined
            strides += [stride] * len(refined)

        assert hidden is not None
        full_size = self.to_full_size(flows[-1], hidden, features_4[:batch])
        return Predictions([full_size, *flows[::-1]], [1, *strides[::-1]])

    def to_full_size(self, flow: Tensor, hidden: Tensor, features_4: Tensor) -> Tensor:
        """Upsample the flow at stride 8 to pixels, along the edges in frame 1's features."""
        mask = self.shares(torch.cat([hidden, self.edges(features_4)], 1))
        return F.interpolate(convex_upsample(8 * flow, mask), scale_factor=2, mode="bilinear")

    def _standardise(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Normalise the brightness and contrast of each pair in B×3×2×H×W frames.

        Returns 2B×3×H×W channels-last images (all first frames, then all second frames), and the
        same images in grey at half the size.
        """
        subsampled = frames[..., ::8, ::8].float()
        mean = subsampled.mean((2, 3, 4), keepdim=True)
        variance = (subsampled - mean).square().mean((1, 2, 3, 4), keepdim=True)
        gain = (variance + (self.rgb_max / 50) ** 2).rsqrt()
        red, green, blue = (frames - mean).mul_(gain).permute(1, 2, 0, 3, 4).unbind()
        images = torch.stack([red, green, blue], -1).flatten(0, 1).permute(0, 3, 1, 2)
        grey = (red + green + blue).flatten(0, 1)[:, None]
        grey = grey[:, :, ::2] + grey[:, :, 1::2]  # faster than avg_pool2d on one channel
        return images.to(frames.dtype), (grey[..., ::2] + grey[..., 1::2]) / 12


class Refiner(nn.Module):
    """Base class of the recurrent blocks that refine the flow at one pyramid level.

    Each pass updates the flow and a hidden state. Both are then upsampled to the next finer level.

    Args:
        channels: The number of channels of the features and of the hidden state.
        coarser_channels: The number of channels of the coarser level's hidden state.
        dilations: The dilation of each residual layer in a pass.
        cue_channels: The number of channels of the extra features that `propose` returns.
        num_candidates: The number of candidate updates that `propose` returns.
    """

    def __init__(
        self,
        channels: int,
        coarser_channels: int,
        dilations: tuple[int, ...],
        cue_channels: int,
        num_candidates: int,
    ) -> None:
        super().__init__()
        # These attribute names are the keys of the released weights.
        self.describe = nn.Conv2d(channels, _MATCH_CHANNELS, 1)  # matching descriptors
        self.context = nn.Conv2d(channels, channels, 1)
        self.handed_down = nn.Conv2d(coarser_channels, channels, 1)  # projects the coarser state
        self.shares = nn.Conv2d(coarser_channels, 9 * 2**2, 1)  # the upsampling mask
        self.window = LocalCorrelation(_RADIUS)
        self.sharpness = nn.Parameter(torch.tensor(2.5))  # the log of the softmax's logit scale
        in_channels = channels + (2 * _RADIUS + 1) ** 2 + 8 + cue_channels
        self.read = nn.Conv2d(in_channels, channels, 1)  # the input projection
        self.think = nn.ModuleList(  # the residual layers
            conv_block(channels, channels, dilation=dilation) for dilation in dilations
        )
        self.decide = nn.Conv2d(channels, 4 + num_candidates, 1)  # the output head
        with torch.no_grad():  # Small weights make an untrained model follow the soft argmax.
            for weight in self.think.parameters():
                weight.mul_(0.5)
            self.decide.weight.mul_(0.1)
            assert self.decide.bias is not None
            self.decide.bias.zero_()[3:] = -2

    def upsample(self, flow: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Upsample the coarser level's flow and hidden state to this level."""
        finer_hidden = F.interpolate(self.handed_down(hidden), scale_factor=2, mode="nearest")
        return convex_upsample(2 * flow.detach(), self.shares(hidden)), finer_hidden

    def feature_pair(self, features: Tensor) -> FeaturePair:
        """Compute the matching descriptors of 2B features: all first frames, then all second."""
        descriptors = self.describe(features)
        with no_autocast(features):
            return FeaturePair(descriptors.float())

    def forward(
        self,
        features: Tensor,
        pair: FeaturePair,
        precomputed: Any,
        flow: Tensor,
        hidden: Tensor | None,
        passes: int,
    ) -> tuple[list[Tensor], Tensor]:
        """Refine the B×2×h×w `flow`, and return the flow after each pass and the hidden state.

        `pair` and `precomputed` are the results of `feature_pair` and `precompute`.
        """
        context = self.context(features[: flow.shape[0]])
        # Under autocast, upsampling may have promoted the hidden state to fp32.
        hidden = context if hidden is None else hidden.to(context.dtype)
        flows = []
        for _ in range(passes):
            flow = flow.detach()
            with no_autocast(flow):
                similarity = self.window(pair.first, pair.warp_second(flow))
                # Neighbouring cells mostly move alike, so their similarities are pooled.
                pooled = F.avg_pool2d(similarity, 3, 1, 1)
                shift = self.window.soft_argmax(pooled * self.sharpness.float().exp())
                smoothing = F.avg_pool2d(flow, 5, 1, 2, count_include_pad=False) - flow
                candidates, cues = self.propose(pair, precomputed, flow, smoothing)
                flow_cues = squash(torch.cat([smoothing, flow, pair.overshoot(flow)], 1))
                cues = torch.cat([flow_cues, shift, cues], 1)
            hidden = self._update_hidden(hidden, context, 2 * similarity, cues)
            outputs = self.decide(hidden).float().contiguous()
            correction, gates, logits = outputs.tensor_split([2, 4], 1)
            step = (gates.sigmoid()[:, :, None] * torch.stack([shift, smoothing], 1)).sum(1)
            flow = flow + self.combine(step, candidates, logits) + correction / 4
            flows.append(flow)
        return flows, hidden

    def _update_hidden(self, hidden: Tensor, context: Tensor, *cues: Tensor) -> Tensor:
        # `torch.cat` keeps the hidden state's layout only if all of its inputs have it.
        cast = (cue.to(hidden.dtype, memory_format=torch.channels_last) for cue in cues)
        hidden = self.read(torch.cat([tanh(hidden), *cast], 1)) + context
        hidden = F.leaky_relu(hidden, 0.1, inplace=True)
        for layer in self.think:
            hidden = hidden + layer(hidden)
        return hidden

    def precompute(self, pair: FeaturePair, grey: Tensor) -> Any:
        """Compute the inputs of `propose` that do not depend on the flow, once for all passes."""
        raise NotImplementedError

    def propose(
        self, pair: FeaturePair, precomputed: Any, flow: Tensor, smoothing: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return K candidate flow updates, B×K×2×h×w, and B×C×h×w features to rate them by."""
        raise NotImplementedError

    def combine(self, step: Tensor, candidates: Tensor, logits: Tensor) -> Tensor:
        """Blend `step`, the local matching update, with the candidates weighted by `logits`."""
        raise NotImplementedError


class CoarseRefiner(Refiner):
    """Refines flow at the coarse levels. Candidates are neighbours' flows and a global match."""

    def __init__(self, channels: int) -> None:
        count = len(_NEIGHBOURS) + 1
        super().__init__(
            channels, channels, (1, 2, 4), cue_channels=3 * count + 1, num_candidates=count
        )
        self.far_sharpness = nn.Parameter(torch.tensor(3.5))  # global matching's log logit scale

    def precompute(self, pair: FeaturePair, grey: Tensor) -> tuple[Tensor, Tensor]:
        return pair.global_match(self.far_sharpness.float().exp())

    def propose(
        self, pair: FeaturePair, precomputed: Any, flow: Tensor, smoothing: Tensor
    ) -> tuple[Tensor, Tensor]:
        global_flow, variance = precomputed
        flows = torch.stack([*_neighbours(flow, _NEIGHBOURS), global_flow], 1)
        candidates = flows - flow[:, None]
        sizes = squash(torch.cat([candidates.detach().flatten(1, 2), variance], 1))
        return candidates, torch.cat([sizes, 2 * pair.similarities(flows.detach())], 1)

    def combine(self, step: Tensor, candidates: Tensor, logits: Tensor) -> Tensor:
        weights = F.pad(logits - 1, (0, 0, 0, 0, 1, 0)).softmax(1)  # Index 0 is for `step`.
        return (weights[:, :, None] * torch.cat([step[:, None], candidates], 1)).sum(1)


class FineRefiner(Refiner):
    """Refines flow at stride 8. Its candidate updates are Lucas-Kanade steps on the grey images."""

    def __init__(self, channels: int, coarser_channels: int) -> None:
        super().__init__(channels, coarser_channels, (1, 2), cue_channels=10, num_candidates=2)

    def precompute(self, pair: FeaturePair, grey: Tensor) -> LucasKanade:
        return LucasKanade(*grey.unflatten(0, (2, -1)))

    def propose(
        self, pair: FeaturePair, precomputed: Any, flow: Tensor, smoothing: Tensor
    ) -> tuple[Tensor, Tensor]:
        steps, quality = precomputed.steps(flow, pair.to_grid_units(flow))
        cues = squash(torch.cat([8 * steps, 8 * smoothing, quality], 1))
        return steps.clamp(-0.5, 0.5).unflatten(1, (2, 2)), cues

    def combine(self, step: Tensor, candidates: Tensor, logits: Tensor) -> Tensor:
        # Damped steps are too short, so their weights go up to 2.
        return step + (2 * logits.sigmoid()[:, :, None] * candidates).sum(1)


def conv_block(
    in_channels: int, channels: int, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    """Make a 3×3 convolution followed by a leaky ReLU."""
    conv = nn.Conv2d(in_channels, channels, 3, stride, padding=dilation, dilation=dilation)
    nn.init.kaiming_normal_(conv.weight, a=0.1)
    return nn.Sequential(conv, nn.LeakyReLU(0.1, inplace=True))


def convex_upsample(flow: Tensor, mask: Tensor) -> Tensor:
    """Upsample flow so that each new value is a weighted mean of the 3×3 cells around it.

    `mask` holds the weights' logits, in 9·factor² channels. The flow's values are not rescaled.
    """
    factor = math.isqrt(mask.shape[1] // 9)
    neighbours = _neighbours(flow, [(dx, dy) for dy in (-1, 0, 1) for dx in (-1, 0, 1)])
    if factor > 2 and is_cpu_inference(mask):
        # This spares transposing a large mask, and storing nine products.
        weights = mask.permute(0, 2, 3, 1).unflatten(3, (9, -1)).softmax(3)[:, None]
        blended = weights[..., 0, :] * neighbours[0][..., None]
        for index in range(1, 9):
            blended.addcmul_(weights[..., index, :], neighbours[index][..., None])
        return blended.unflatten(4, (factor, -1)).transpose(3, 4).flatten(4, 5).flatten(2, 3)
    weights = mask.float().contiguous().unflatten(1, (9, 1, -1)).softmax(1)
    blended = (weights * torch.stack(neighbours, 1)[:, :, :, None]).sum(1)
    return F.pixel_shuffle(blended.flatten(1, 2), factor)


def _encoder_stage(in_channels: int, channels: int) -> nn.Sequential:
    return nn.Sequential(
        conv_block(in_channels, channels, stride=2), conv_block(channels, channels)
    )


def _neighbours(flow: Tensor, offsets: Sequence[tuple[int, int]]) -> list[Tensor]:
    """Return one shifted copy of `flow` per offset (dx, dy), with replicate padding."""
    height, width = flow.shape[-2:]
    pad = max(abs(step) for offset in offsets for step in offset)
    padded = F.pad(flow, (pad,) * 4, mode="replicate")
    return [padded[..., pad + dy :, pad + dx :][..., :height, :width] for dx, dy in offsets]


def squash(values: Tensor) -> Tensor:
    """Squash values into (-2, 2) by softsign, so large motion stays in the range of training."""
    return 2 * F.softsign(values)


def tanh(values: Tensor) -> Tensor:
    """Compute tanh. On a CPU, doing so by the sigmoid is three times as fast."""
    if values.device.type == "cpu" and values.dtype == torch.float32:
        return (2 * values).sigmoid_().mul(2).sub_(1)
    return values.tanh()


def no_autocast(tensor: Tensor) -> torch.autocast:
    """Return a context in which operations on the tensor's device keep their inputs' precision."""
    return torch.autocast(tensor.device.type, enabled=False)
