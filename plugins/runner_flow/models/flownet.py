"""The networks that FlowNet2 is built from: FlowNetS, FlowNetC, FlowNetSD and the fusion network.

FlowNetS and FlowNetC are from Dosovitskiy et al. (ICCV 2015), and the other two from Ilg et al.
(CVPR 2017). Each is an encoder, given by a table of layers, and a decoder that refines the flow
level by level. Level N is at 1/2^N of the input size. The layers are direct attributes under their
published names, so that published checkpoints load. `fastpath.py` speeds them up from outside.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch.nn.functional as F
from torch import Tensor, nn

from runner_flow.ops import correlate
from runner_flow.ops.concat import Concat

_NEGATIVE_SLOPE = 0.1
_CORRELATION_RADIUS = 10
_CORRELATION_STRIDE = 2
_REDIR_CHANNELS = 32


class LayerSpec(NamedTuple):
    """One encoder convolution. `convN` downsamples to 1/2^N size, and `convN_1` keeps that size."""

    name: str
    channels: int
    kernel: int = 3

    @property
    def level(self) -> int:
        return int(self.name[len("conv")])

    @property
    def stride(self) -> int:
        return 1 if self.level == 0 or self.name.endswith("_1") else 2


_LARGE_KERNEL_STEM = (
    LayerSpec("conv1", 64, kernel=7),
    LayerSpec("conv2", 128, kernel=5),
    LayerSpec("conv3", 256, kernel=5),
)
_SMALL_KERNEL_STEM = (
    LayerSpec("conv0", 64),
    LayerSpec("conv1", 64),
    LayerSpec("conv1_1", 128),
    LayerSpec("conv2", 128),
    LayerSpec("conv2_1", 128),
)
_DEEP_LAYERS = (
    LayerSpec("conv3_1", 256),
    LayerSpec("conv4", 512),
    LayerSpec("conv4_1", 512),
    LayerSpec("conv5", 512),
    LayerSpec("conv5_1", 512),
    LayerSpec("conv6", 1024),
    LayerSpec("conv6_1", 1024),
)


class EncoderDecoder(nn.Module):
    """The base of the FlowNet networks. An instance has no layers until `build` is called."""

    def build(self, batch_norm: bool) -> Self:
        """Create and initialise the layers."""
        self._batch_norm = batch_norm
        self._level_channels: dict[int, int] = {}
        self._add_layers()
        self.concat = Concat()
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.xavier_uniform_(module.weight)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        return self

    def predict_flows(self, inputs: Tensor) -> list[Tensor]:
        """Return the flow at each decoder level, finest first, before scaling by `div_flow`."""
        return self._decode(self._encode(inputs))

    def _encode(self, inputs: Tensor) -> dict[int, Tensor]:
        return self._run_encoder(self._encoder_layers, inputs)

    def _run_encoder(self, layers: Sequence[LayerSpec], x: Tensor) -> dict[int, Tensor]:
        """Apply `layers` in order, and return the last output at each level."""
        features = {}
        for layer in layers:
            x = getattr(self, layer.name)(x)
            features[layer.level] = x
        return features

    def _decode(self, features: dict[int, Tensor]) -> list[Tensor]:
        deepest = max(features)
        x = features[deepest]
        flows = [getattr(self, f"predict_flow{deepest}")(x)]
        for level in self._decoder_levels:
            upsampled_flow = getattr(self, f"upsampled_flow{level + 1}_to_{level}")(flows[-1])
            deconv = getattr(self, f"deconv{level}")
            x = self.concat(features[level], deconv(x), upsampled_flow)
            head_input = getattr(self, f"inter_conv{level}")(x) if self._has_inter_conv else x
            flows.append(getattr(self, f"predict_flow{level}")(head_input))
        return [flow.contiguous() for flow in reversed(flows)]

    def _add_layers(self) -> None:
        raise NotImplementedError

    def _add_encoder(self, in_channels: int, layers: Sequence[LayerSpec]) -> None:
        for layer in layers:
            block = self._conv_block(in_channels, layer.channels, layer.kernel, layer.stride)
            self.add_module(layer.name, block)
            in_channels = self._level_channels[layer.level] = layer.channels
        self._encoder_layers = layers

    def _add_decoder(self, finest: int, inter_conv: bool, upsampling_bias: bool = True) -> None:
        """Add the decoder's layers, from the deepest level to the level `finest`.

        With `inter_conv`, an extra 3×3 convolution comes before each of these levels' flow heads.
        """
        deepest = max(self._level_channels)
        self._decoder_levels = range(deepest - 1, finest - 1, -1)
        self._has_inter_conv = inter_conv
        in_channels = self._level_channels[deepest]
        self.add_module(f"predict_flow{deepest}", nn.Conv2d(in_channels, 2, 3, padding=1))
        for level in self._decoder_levels:
            channels = 16 * 2**level
            deconv = nn.Sequential(_deconv(in_channels, channels), _leaky_relu())
            self.add_module(f"deconv{level}", deconv)
            self.add_module(f"upsampled_flow{level + 1}_to_{level}", _deconv(2, 2, upsampling_bias))
            in_channels = self._level_channels[level] + channels + 2
            if inter_conv:
                smoothing = nn.Sequential(nn.Conv2d(in_channels, channels, 3, padding=1))
                if self._batch_norm:
                    smoothing.append(nn.BatchNorm2d(channels))
                self.add_module(f"inter_conv{level}", smoothing)
            head = nn.Conv2d(channels if inter_conv else in_channels, 2, 3, padding=1)
            self.add_module(f"predict_flow{level}", head)

    def _conv_block(self, in_channels: int, channels: int, kernel: int, stride: int) -> nn.Module:
        padding, bias = kernel // 2, not self._batch_norm
        conv = nn.Conv2d(in_channels, channels, kernel, stride, padding, bias=bias)
        if self._batch_norm:
            return nn.Sequential(conv, nn.BatchNorm2d(channels), _leaky_relu())
        return nn.Sequential(conv, _leaky_relu())


class FlowNetS(EncoderDecoder):
    """FlowNetS ("simple"): an encoder and decoder on both frames, stacked along the channels."""

    _in_channels = 6

    def _add_layers(self) -> None:
        self._add_encoder(self._in_channels, (*_LARGE_KERNEL_STEM, *_DEEP_LAYERS))
        self._add_decoder(finest=2, inter_conv=False, upsampling_bias=False)


class RefinementFlowNetS(FlowNetS):
    """A FlowNetS that refines the flow of the network before it in a stack."""

    _in_channels = 12  # both frames, the warped second frame, the flow and the brightness error


class FlowNetC(EncoderDecoder):
    """FlowNetC ("correlation"): encodes each frame alone, then correlates their features."""

    def _add_layers(self) -> None:
        self._add_encoder(3, _LARGE_KERNEL_STEM)
        self.conv_redir = self._conv_block(
            self._level_channels[3], _REDIR_CHANNELS, kernel=1, stride=1
        )
        self._add_encoder(_REDIR_CHANNELS + (2 * _CORRELATION_RADIUS + 1) ** 2, _DEEP_LAYERS)
        self._add_decoder(finest=2, inter_conv=False)

    def _encode(self, inputs: Tensor) -> dict[int, Tensor]:
        # The published networks compute BatchNorm statistics per frame, so frames are not batched.
        first, second = (self._run_encoder(_LARGE_KERNEL_STEM, x) for x in inputs.chunk(2, dim=1))
        correlation = correlate(first[3], second[3], _CORRELATION_RADIUS, _CORRELATION_STRIDE)
        x = self.concat(self.conv_redir(first[3]), F.leaky_relu(correlation, _NEGATIVE_SLOPE))
        return first | self._run_encoder(_DEEP_LAYERS, x)


class FlowNetSD(EncoderDecoder):
    """FlowNetSD ("small displacement"): a FlowNetS with 3×3 kernels and a first stride of 1."""

    def _add_layers(self) -> None:
        self._add_encoder(6, (*_SMALL_KERNEL_STEM, LayerSpec("conv3", 256), *_DEEP_LAYERS))
        self._add_decoder(finest=2, inter_conv=True)


class FlowNetFusion(EncoderDecoder):
    """The shallow network that fuses the large- and small-displacement flows at full size."""

    def _add_layers(self) -> None:
        self._add_encoder(11, _SMALL_KERNEL_STEM)
        self._add_decoder(finest=0, inter_conv=True)


def _deconv(in_channels: int, channels: int, bias: bool = True) -> nn.ConvTranspose2d:
    """Make a transposed convolution that doubles the height and width."""
    return nn.ConvTranspose2d(in_channels, channels, kernel_size=4, stride=2, padding=1, bias=bias)


def _leaky_relu() -> nn.LeakyReLU:
    return nn.LeakyReLU(_NEGATIVE_SLOPE, inplace=True)
