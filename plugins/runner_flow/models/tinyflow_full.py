"""TinyFlow's full design: as much accuracy as fits into a tenth of RAFTSmall's time on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner_flow.models.tinyflow_parts import Polisher, Searcher, blend, layer
from runner_flow.ops.cpu_fastpath import joined
from runner_flow.predictions import Predictions

_FINE_WIDTH, _COARSE_WIDTH = 48, 80


class FullDesign(nn.Module):
    """It searches from the coarsest level down to stride 16, and polishes at stride 8.

    Both of those are always there, so fewer than three `levels` count as three.
    """

    def __init__(self, levels: int, rgb_max: float, passes: int) -> None:
        super().__init__()
        self.levels, self.rgb_max = levels, rgb_max
        self.passes = (passes, 1, 2)  # at stride 8, at stride 16, and on each level above
        self.to_4 = nn.Sequential(layer(3, 16, stride=2), layer(16, 32, stride=2))
        self.to_8 = _stage(32, _FINE_WIDTH)
        self.to_16 = _stage(_FINE_WIDTH, _COARSE_WIDTH)
        self.coarser = _stage(_COARSE_WIDTH, _COARSE_WIDTH)
        self.searcher = Searcher(_COARSE_WIDTH)
        self.polisher = Polisher(_FINE_WIDTH, _COARSE_WIDTH)
        self.edges = layer(32, 32, stride=2)
        self.shares = nn.Conv2d(_FINE_WIDTH + 32, 9 * 4**2, 1)

    def forward(self, frames: Tensor, start: Tensor | None) -> Predictions:
        pairs = frames.shape[0]
        pictures, grey = self._standardised(frames)
        at_4 = self.to_4(pictures)
        pyramid = [self.to_8(at_4)]
        pyramid.append(self.to_16(pyramid[0]))
        if self.levels > 3:
            pyramid.append(self.coarser(pyramid[1]))
        # Further levels read smaller pictures: a stage is not trained on its own output.
        while len(pyramid) < self.levels - 1:
            pictures = F.avg_pool2d(pictures, 2)
            pyramid.append(self.coarser(self.to_16(self.to_8(self.to_4(pictures)))))

        flows: list[Tensor] = []  # each in cells of its own level
        strides: list[int] = []
        state = None
        for height, features in reversed([*enumerate(pyramid)]):
            refiner, stride = self.searcher if height else self.polisher, 8 * 2**height
            if state is not None:
                flow, state = refiner.inherit(flows[-1], state)
                flows.append(flow)
            elif start is not None:
                flow = F.avg_pool2d(start.float(), stride) / stride
            else:
                flow = grey.new_zeros(pairs, 2, *features.shape[-2:])
            found, state = refiner(features, flow, state, self.passes[min(height, 2)], grey)
            flows += found
            strides += [stride] * (len(flows) - len(strides))
        assert state is not None
        halved = blend(8 * flows[-1], self.shares(joined(state, self.edges(at_4[:pairs]))))
        whole = F.interpolate(halved, scale_factor=2, mode="bilinear")
        return Predictions([whole, *flows[::-1]], [1, *strides[::-1]])

    def _standardised(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Both frames as one batch, at the usual brightness and contrast, and grey at half size."""
        some = frames[..., ::8, ::8].float()
        mean = some.mean((2, 3, 4), keepdim=True)
        variance = (some - mean).square().mean((1, 2, 3, 4), keepdim=True)
        gain = (variance + (self.rgb_max / 50) ** 2).rsqrt()
        red, green, blue = (frames - mean).mul_(gain).permute(1, 2, 0, 3, 4).unbind()
        pictures = torch.stack([red, green, blue], -1).flatten(0, 1).permute(0, 3, 1, 2)
        rows = (red + green + blue).flatten(0, 1)[:, None]
        rows = rows[:, :, ::2] + rows[:, :, 1::2]  # quicker than avg_pool2d on one channel
        return pictures.to(frames.dtype), (rows[..., ::2] + rows[..., 1::2]) / 12


def _stage(channels: int, width: int) -> nn.Sequential:
    return nn.Sequential(layer(channels, width, stride=2), layer(width, width))
