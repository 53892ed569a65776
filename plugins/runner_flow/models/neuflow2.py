"""NeuFlow v2 (Zhang, Gupta, Jiang and Singh, 2024).

Layers have the names that the authors' published files use. Of the backbone's 192 channels, the
first 64 are context, and the rest are features for matching.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner import Pretrained, between
from runner_flow.models.frame_cache import FrameCacheMixin
from runner_flow.models.hub_weights import NEUFLOW2_WEIGHTS
from runner_flow.models.layers import same_conv
from runner_flow.ops import CorrelationPyramid, OnDemandPyramid
from runner_flow.ops.attention import attention, to_maps, to_tokens
from runner_flow.ops.concat import Concat
from runner_flow.ops.pyramid import pyramid_bytes
from runner_flow.ops.upsampling import convex_upsample
from runner_flow.predictions import Predictions

Iterations = Annotated[int, between(1, 1000)]

_CONTEXT_DIM, _FEATURE_DIM, _HIDDEN_DIM = 64, 128, 64
_DIM = _CONTEXT_DIM + _FEATURE_DIM
_RADIUS, _MAX_HIDDEN = 4, 4.0


class NeuFlow2(FrameCacheMixin, nn.Module):
    """NeuFlow v2: a global match at 1/16 size, refined by plain convolutions (9.0 M parameters).

    Args:
        iterations: The number of refinements at 1/8 of the frame size.
        coarse_iterations: The number of refinements at 1/16, which come first.
        training_iterations: In training, the numbers of refinements at 1/16 and at 1/8.
        rgb_max: The maximum pixel value. Frames are divided by it.
    """

    size_multiple = 16
    smallest_size = 32
    pretrained: ClassVar[Mapping[str, Pretrained]] = NEUFLOW2_WEIGHTS
    loss_defaults: ClassVar[Mapping[str, Any]] = {
        "loss": "SequenceLoss",
        "loss_gamma": 0.9,
    }

    def __init__(
        self,
        iterations: Iterations = 8,
        coarse_iterations: Iterations = 1,
        training_iterations: tuple[Iterations, Iterations] = (4, 7),
        rgb_max: float = 255.0,
    ) -> None:
        super().__init__()
        self.iterations, self.coarse_iterations = iterations, coarse_iterations
        self.training_iterations = training_iterations
        self.rgb_max = rgb_max
        self.backbone = Backbone()
        self.cross_attn_s16 = CrossAttention()
        self.merge_s8 = _merger(_FEATURE_DIM)
        self.context_merge_s8 = _merger(_CONTEXT_DIM)
        self.refine_s16 = Refiner(width=128)
        self.refine_s8 = Refiner(width=96)
        self.conv_s8 = ConvBlock(3, 128, kernel=8, stride=8, padding=0)
        self.upsample_s8 = Upsampler()
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.xavier_uniform_(weight)

    def forward(self, frames: Tensor, on_demand: bool = False) -> Tensor | Predictions:
        """Return the flow, or in training every iteration's flow with the last one first.

        Args:
            frames: B×3×2×H×W pairs of frames.
            on_demand: Compute correlations as they are looked up. Same result, less memory.
        """
        first, second = (frames / self.rgb_max).unbind(2)
        features16, context16, features8, context8 = self._encode(first, second)
        coarse_iterations, iterations = self.coarse_iterations, self.iterations
        if self.training:
            coarse_iterations, iterations = self.training_iterations

        flow = _match_globally(*features16.chunk(2))
        coarse = [
            *_refine(self.refine_s16, flow, features16, context16, coarse_iterations, on_demand)
        ]
        flow = 2 * F.interpolate(coarse[-1], scale_factor=2)
        fine = [*_refine(self.refine_s8, flow, features8, context8, iterations, on_demand)]

        guide = self.conv_s8(first)
        if not self.training:
            return self.upsample_s8(fine[-1], guide)
        flows = [*coarse, *(self.upsample_s8(flow, guide) for flow in fine)]
        units = [16] * len(coarse) + [1] * len(fine)
        return Predictions(flows[::-1], units[::-1])

    def _encode(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the features and the context at 1/16 size, and then at 1/8.

        The features are those of both frames, one batch after the other. The context is frame 1's.
        """
        if self.training:  # BatchNorm takes its statistics over both frames.
            maps8, maps16 = self.backbone(torch.cat([first, second]))
        else:
            encoded = (self.encode_frame(self.backbone, frame) for frame in (first, second))
            maps8, maps16 = map(torch.cat, zip(*encoded, strict=True))
        context16, features16 = _split_channels(self.cross_attn_s16(maps16))
        context8, features8 = _split_channels(maps8)
        features8 = self.merge_s8(_with_coarser(features8, features16))
        context8 = self.context_merge_s8(_with_coarser(context8, context16))
        return features16, context16, features8, context8

    def all_pairs_bytes(self, height: int, width: int) -> int:
        """Return the bytes of one pair's correlation volume, which `on_demand` avoids storing."""
        return pyramid_bytes(height // 8, width // 8, levels=1)


def _split_channels(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Split both frames' maps into frame 1's context and both frames' features."""
    return maps.chunk(2)[0][:, :_CONTEXT_DIM].relu(), maps[:, _CONTEXT_DIM:]


def _with_coarser(fine: Tensor, coarse: Tensor) -> Tensor:
    return torch.cat([fine, F.interpolate(coarse, scale_factor=2)], 1)


def _match_globally(first: Tensor, second: Tensor) -> Tensor:
    """Return the flow from each cell to the mean position of the cells that match it, in fp32."""
    positions = _grid(first).flip(1).float()
    # PyTorch's kernels that store no weights need values as wide as the keys.
    values = F.pad(positions, (0, 0, 0, 0, 0, _FEATURE_DIM - 2))
    with torch.autocast(first.device.type, enabled=False):
        matched = attention(to_tokens(first.float()), to_tokens(second.float()), to_tokens(values))
    return to_maps(matched[..., :2], like=first) - positions


def _refine(
    refiner: nn.Module,
    flow: Tensor,
    features: Tensor,
    context: Tensor,
    iterations: int,
    on_demand: bool,
) -> Iterator[Tensor]:
    """Yield the flow in cells after each iteration of a refiner."""
    first, second = features.chunk(2)
    volume = (OnDemandPyramid if on_demand else CorrelationPyramid)(first, second, levels=1)
    hidden = context.new_zeros(context.shape[0], _HIDDEN_DIM, *context.shape[2:])
    for _ in range(iterations):
        hidden, delta_flow = refiner(volume.look_up(flow, _RADIUS), context, hidden, flow)
        flow = flow + delta_flow
        yield flow
        # The first iteration passes its gradient on, which is how the global match learns.
        flow = flow.detach()


def _grid(like: Tensor) -> Tensor:
    """Return each cell's row and column, as B×2×h×w."""
    rows, columns = (torch.arange(side, device=like.device) for side in like.shape[2:])
    grid = torch.stack(torch.meshgrid(rows, columns, indexing="ij")).to(like.dtype)
    return grid.expand(like.shape[0], -1, -1, -1)


def _merger(channels: int) -> nn.Sequential:
    """Make the layers that merge the maps of two scales."""
    return nn.Sequential(
        same_conv(2 * channels, channels, 3, bias=False),
        nn.GELU(),
        same_conv(channels, channels, 3, bias=False),
        nn.BatchNorm2d(channels),
    )


def _conv_leaky(in_channels: int, channels: int) -> nn.Sequential:
    conv = same_conv(in_channels, channels, 3, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, relu=nn.LeakyReLU(0.1, inplace=True)))


class ConvBlock(nn.Module):
    """Two convolutions, each with BatchNorm and a leaky ReLU. The second is 3×3."""

    def __init__(
        self, in_channels: int, channels: int, kernel: int = 3, stride: int = 1, padding: int = 1
    ) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, channels, kernel, stride, padding, bias=False)
        self.norm1 = nn.BatchNorm2d(channels)
        self.conv2 = same_conv(channels, channels, 3, bias=False)
        self.norm2 = nn.BatchNorm2d(channels)
        self.relu = nn.LeakyReLU(0.1, inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x))))))


class Backbone(nn.Module):
    """A shallow encoder of an image pyramid, which gives maps at 1/8 and 1/16 of the size."""

    def __init__(self) -> None:
        super().__init__()
        self.block_8_1 = ConvBlock(3, 256, kernel=8, stride=4, padding=2)
        self.block_8_2 = ConvBlock(3, 128, kernel=6, stride=2, padding=2)
        self.block_cat_8 = ConvBlock(256 + 128, _DIM)
        self.block_16_1 = ConvBlock(3, 128, kernel=6, stride=2, padding=2)
        self.block_8_16 = ConvBlock(_DIM, 128, kernel=6, stride=2, padding=2)
        self.block_cat_16 = ConvBlock(128 + 128, _DIM - 2)  # Positions are the last two channels.
        self.concat = Concat()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        half = F.avg_pool2d(images, 2)
        quarter = F.avg_pool2d(half, 2)
        eighth = F.avg_pool2d(quarter, 2)
        maps8 = self.block_cat_8(self.concat(self.block_8_1(half), self.block_8_2(quarter)))
        maps16 = self.block_cat_16(self.concat(self.block_16_1(eighth), self.block_8_16(maps8)))
        centre = maps16.new_tensor(maps16.shape[2:]).view(2, 1, 1) / 2
        return maps8, self.concat(maps16, _grid(maps16) - centre)


class CrossAttention(nn.Module):
    """Updates each frame's maps from the other's. The batch holds frames 1, and then frames 2."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(AttentionLayer() for _ in range(2))
        self.norm = nn.BatchNorm2d(_DIM)

    def forward(self, maps: Tensor) -> Tensor:
        tokens = to_tokens(maps)
        for layer in self.layers:
            first, second = tokens.chunk(2)
            tokens = layer(tokens, torch.cat([second, first]))
        return self.norm(to_maps(tokens, like=maps))


class AttentionLayer(nn.Module):
    """A transformer layer with one head, whose keys and values come from the other frame."""

    def __init__(self) -> None:
        super().__init__()
        self.q_proj = nn.Linear(_DIM, _DIM)
        self.k_proj = nn.Linear(_DIM, _DIM)
        self.v_proj = nn.Linear(_DIM, _DIM)
        self.merge = nn.Linear(_DIM, _DIM)
        self.norm1 = nn.LayerNorm(_DIM)
        self.mlp = nn.Sequential(
            nn.Linear(2 * _DIM, 2 * _DIM, bias=False),
            nn.GELU(),
            nn.Linear(2 * _DIM, _DIM, bias=False),
        )
        self.norm2 = nn.LayerNorm(_DIM)

    def forward(self, tokens: Tensor, others: Tensor) -> Tensor:
        message = attention(self.q_proj(tokens), self.k_proj(others), self.v_proj(others))
        message = self.norm1(self.merge(message))
        return tokens + self.norm2(self.mlp(torch.cat([tokens, message], 2)))


class Refiner(nn.Module):
    """One iteration: eight convolutions give a new hidden state and a flow update."""

    def __init__(self, width: int) -> None:
        super().__init__()
        in_channels = (2 * _RADIUS + 1) ** 2 + _CONTEXT_DIM + _HIDDEN_DIM + 2 + 1
        self.conv1 = _conv_leaky(in_channels, 128)
        self.conv2 = _conv_leaky(128, width)
        self.conv_layers = nn.Sequential(*(_conv_leaky(width, width) for _ in range(5)))
        self.conv3 = same_conv(width, 2 + _HIDDEN_DIM, 3)
        self.concat = Concat()

    def forward(
        self, correlation: Tensor, context: Tensor, hidden: Tensor, flow: Tensor
    ) -> tuple[Tensor, Tensor]:
        radius = torch.full_like(context[:, :1], _RADIUS)  # The weights expect it as a channel.
        x = self.concat(
            correlation.to(context.dtype), context, hidden, flow.to(context.dtype), radius
        )
        x = self.conv3(self.conv_layers(self.conv2(self.conv1(x))))
        return x[:, 2:].clamp(-_MAX_HIDDEN, _MAX_HIDDEN), x[:, :2]


class Upsampler(nn.Module):
    """Upsamples a flow at 1/8 size to pixels, with a mask that is predicted from frame 1."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = same_conv(2 + 128, 256, 3)
        self.conv2 = same_conv(256, 512, 3)
        self.conv3 = same_conv(512, 9 * 8**2, 1)
        self.relu = nn.ReLU()
        self.concat = Concat()

    def forward(self, flow: Tensor, guide: Tensor) -> Tensor:
        x = self.relu(self.conv1(self.concat(flow.to(guide.dtype), guide)))
        return convex_upsample(8 * flow, self.conv3(self.relu(self.conv2(x))), 8)
