"""The single nets of the FlowNet2 family: one encoder and one decoder, laid out by tables.

Layers sit directly on the net under the published names, so that published checkpoints load.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch.nn.functional as F
from torch import Tensor, nn

from runner_flow.ops import correlate
from runner_flow.ops.cpu_fastpath import joined, through

_SLOPE = 0.1
_CORRELATION_RADIUS = 10
_CORRELATION_STRIDE = 2
_REDIRECTED_CHANNELS = 32


class Layer(NamedTuple):
    """An encoder layer. `convN` halves the size on the way to level N; `convN_1` keeps it."""

    name: str
    channels: int
    kernel: int = 3

    @property
    def level(self) -> int:
        return int(self.name[len("conv")])

    @property
    def stride(self) -> int:
        return 1 if self.level == 0 or self.name.endswith("_1") else 2


_WIDE_START = (Layer("conv1", 64, 7), Layer("conv2", 128, 5), Layer("conv3", 256, 5))
_FINE_START = (
    Layer("conv0", 64),
    Layer("conv1", 64),
    Layer("conv1_1", 128),
    Layer("conv2", 128),
    Layer("conv2_1", 128),
)
_DEEP = (
    Layer("conv3_1", 256),
    Layer("conv4", 512),
    Layer("conv4_1", 512),
    Layer("conv5", 512),
    Layer("conv5_1", 512),
    Layer("conv6", 1024),
    Layer("conv6_1", 1024),
)


class EncoderDecoder(nn.Module):
    """A net, which has no layers until `lay_out` is called."""

    def lay_out(self, batch_norm: bool) -> Self:
        self._batch_norm = batch_norm
        self._widths: dict[int, int] = {}
        self._add_layers()
        self._initialise()
        return self

    def flows(self, inputs: Tensor) -> list[Tensor]:
        """The flow of each level in the net's own unit, finest first."""
        return self._decode(self._encode(inputs))

    def _add_layers(self) -> None:
        raise NotImplementedError

    def _add_encoder(self, channels: int, layers: Sequence[Layer]) -> None:
        for layer in layers:
            self.add_module(
                layer.name, self._conv(channels, layer.channels, layer.kernel, layer.stride)
            )
            channels = self._widths[layer.level] = layer.channels
        self._layers = layers

    def _add_decoder(self, finest: int, smooths: bool, upsampling_bias: bool = True) -> None:
        deepest = max(self._widths)
        self._levels = range(deepest - 1, finest - 1, -1)
        self._smooths = smooths
        channels = self._widths[deepest]
        self.add_module(f"predict_flow{deepest}", nn.Conv2d(channels, 2, 3, padding=1))
        for level in self._levels:
            width = 16 * 2**level
            deconv = nn.Sequential(_doubling(channels, width), nn.LeakyReLU(_SLOPE, inplace=True))
            self.add_module(f"deconv{level}", deconv)
            upsampling = _doubling(2, 2, upsampling_bias)
            self.add_module(f"upsampled_flow{level + 1}_to_{level}", upsampling)
            channels = self._widths[level] + width + 2
            if smooths:
                norm = [nn.BatchNorm2d(width)] if self._batch_norm else []
                smoothing = nn.Sequential(nn.Conv2d(channels, width, 3, padding=1), *norm)
                self.add_module(f"inter_conv{level}", smoothing)
            head = nn.Conv2d(width if smooths else channels, 2, 3, padding=1)
            self.add_module(f"predict_flow{level}", head)

    def _conv(self, channels: int, width: int, kernel: int, stride: int) -> nn.Sequential:
        return nn.Sequential(
            nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=not self._batch_norm),
            *([nn.BatchNorm2d(width)] if self._batch_norm else []),
            nn.LeakyReLU(_SLOPE, inplace=True),
        )

    def _initialise(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.xavier_uniform_(module.weight)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def _encode(self, inputs: Tensor) -> dict[int, Tensor]:
        return self._through(self._layers, inputs)

    def _through(self, layers: Sequence[Layer], features: Tensor) -> dict[int, Tensor]:
        """The last output of each level."""
        by_level = {}
        for layer in layers:
            features = by_level[layer.level] = self._run(layer.name, features)
        return by_level

    def _decode(self, features: dict[int, Tensor]) -> list[Tensor]:
        state = features[max(features)]
        flows = [self._run(f"predict_flow{max(features)}", state)]
        for level in self._levels:
            upsampled = self._run(f"upsampled_flow{level + 1}_to_{level}", flows[-1])
            state = joined(features[level], self._run(f"deconv{level}", state), upsampled)
            smoothed = self._run(f"inter_conv{level}", state) if self._smooths else state
            flows.append(self._run(f"predict_flow{level}", smoothed))
        return [flow.contiguous() for flow in reversed(flows)]

    def _run(self, name: str, inputs: Tensor) -> Tensor:
        return through(inputs, self.get_submodule(name))


def _doubling(channels: int, width: int, bias: bool = True) -> nn.ConvTranspose2d:
    return nn.ConvTranspose2d(channels, width, kernel_size=4, stride=2, padding=1, bias=bias)


class SimpleNet(EncoderDecoder):
    _input_channels = 6

    def _add_layers(self) -> None:
        self._add_encoder(self._input_channels, (*_WIDE_START, *_DEEP))
        self._add_decoder(finest=2, smooths=False, upsampling_bias=False)


class RefiningNet(SimpleNet):
    _input_channels = 12  # both frames, the warped second one, the flow so far and its error


class SmallDisplacementNet(EncoderDecoder):
    def _add_layers(self) -> None:
        self._add_encoder(6, (*_FINE_START, Layer("conv3", 256), *_DEEP))
        self._add_decoder(finest=2, smooths=True)


class FusionNet(EncoderDecoder):
    def _add_layers(self) -> None:
        self._add_encoder(11, _FINE_START)
        self._add_decoder(finest=0, smooths=True)


class CorrelationNet(EncoderDecoder):
    def _add_layers(self) -> None:
        self._add_encoder(3, _WIDE_START)
        self.conv_redir = self._conv(self._widths[3], _REDIRECTED_CHANNELS, kernel=1, stride=1)
        self._add_encoder(_REDIRECTED_CHANNELS + (2 * _CORRELATION_RADIUS + 1) ** 2, _DEEP)
        self._add_decoder(finest=2, smooths=False)

    def _encode(self, inputs: Tensor) -> dict[int, Tensor]:
        # One frame at a time, since BatchNorm's statistics are per frame in the published nets.
        first, second = (self._through(_WIDE_START, frame) for frame in inputs.chunk(2, dim=1))
        matches = correlate(first[3], second[3], _CORRELATION_RADIUS, _CORRELATION_STRIDE)
        both = joined(self._run("conv_redir", first[3]), F.leaky_relu(matches, _SLOPE))
        return first | self._through(_DEEP, both)
