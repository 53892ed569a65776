"""The refiners of TinyFlow's full design.

Structure proposes moves, and the layers mostly learn which to trust. Flow is in cells of its own
level. It and all matching are fp32, whatever the precision of the layers.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner_flow.ops.cpu_fastpath import joined
from runner_flow.ops.lucas_kanade import Patches
from runner_flow.ops.matching import Level, Window

_RADIUS, _MATCHED = 3, 32
#: The neighbours whose flow a cell tries out, as (dx, dy).
_NEIGHBOURS = ((-2, 0), (2, 0), (0, -2), (0, 2), (-4, -4), (4, -4), (-4, 4), (4, 4))


def layer(channels: int, width: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(channels, width, 3, stride, dilation, dilation)
    nn.init.kaiming_normal_(convolution.weight, a=0.1)
    return nn.Sequential(convolution, nn.LeakyReLU(0.1, inplace=True))


def blend(flow: Tensor, shares: Tensor) -> Tensor:
    """A finer flow, in which each value is a weighted mean of the 3×3 cells around it."""
    factor = math.isqrt(shares.shape[1] // 9)
    weights = shares.float().contiguous().unflatten(1, (9, 1, -1)).softmax(1)
    around = torch.stack(_shifted(flow, [(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)]), 1)
    return F.pixel_shuffle((weights * around[:, :, :, None]).sum(1).flatten(1, 2), factor)


class Refiner(nn.Module):
    """Takes a level's flow through some passes, with a state that goes on to the next level.

    Args:
        width: The channels of its features and its state.
        above: Those of the state that it inherits.
        dilations: One for each layer of a pass.
        hints: How many channels of hints `propose` gives.
        choices: How many channels `combine` takes.
    """

    def __init__(
        self, width: int, above: int, dilations: tuple[int, ...], hints: int, choices: int
    ) -> None:
        super().__init__()
        self.describe = nn.Conv2d(width, _MATCHED, 1)
        self.context = nn.Conv2d(width, width, 1)
        self.handed_down = nn.Conv2d(above, width, 1)
        self.shares = nn.Conv2d(above, 9 * 2**2, 1)
        self.window = Window(_RADIUS)
        self.sharpness = nn.Parameter(torch.tensor(2.5))  # a logarithm
        self.read = nn.Conv2d(width + (2 * _RADIUS + 1) ** 2 + 8 + hints, width, 1)
        self.think = nn.ModuleList(layer(width, width, dilation=each) for each in dilations)
        self.decide = nn.Conv2d(width, 4 + choices, 1)
        with torch.no_grad():  # at first it follows the soft argmax, and little else
            for weight in self.think.parameters():
                weight.mul_(0.5)
            self.decide.weight.mul_(0.1)
            assert self.decide.bias is not None
            self.decide.bias.zero_()[3:] = -2

    def inherit(self, flow: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Flow and state of the level above, at twice their size."""
        finer = F.interpolate(self.handed_down(state), scale_factor=2, mode="nearest")
        return blend(2 * flow.detach(), self.shares(state)), finer

    def forward(
        self, features: Tensor, flow: Tensor, state: Tensor | None, passes: int, grey: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Each pass's flow, and the state. `features` and `grey` have both frames as one batch."""
        context, described = self.context(features[: flow.shape[0]]), self.describe(features)
        # Under autocast, upsampling may have widened it.
        state = context if state is None else state.to(context.dtype)
        with _in_fp32(flow):
            level = Level(described.float())
            survey = self.survey(level, grey)
        flows = []
        for _ in range(passes):
            flow = flow.detach()
            with _in_fp32(flow):
                similarity = self.window(level.here, level.seen_along(flow))
                # Neighbours mostly move alike, so they vote too.
                votes = F.avg_pool2d(similarity, 3, 1, 1)
                shift = self.window.mean_shift(votes * self.sharpness.float().exp())
                smoothing = F.avg_pool2d(flow, 5, 1, 2, count_include_pad=False) - flow
                moves, hints = self.propose(level, survey, flow, smoothing)
                usual = _bounded(torch.cat([smoothing, flow, level.overshoot(flow)], 1))
                hints = torch.cat([usual, shift, hints], 1)
            state = self._next_state(state, context, 2 * similarity, hints)
            decision = self.decide(state).float().contiguous()
            correction, trust, choice = decision.tensor_split([2, 4], 1)
            step = (trust.sigmoid()[:, :, None] * torch.stack([shift, smoothing], 1)).sum(1)
            flow = flow + self.combine(step, moves, choice) + correction / 4
            flows.append(flow)
        return flows, state

    def _next_state(self, state: Tensor, context: Tensor, *evidence: Tensor) -> Tensor:
        alike = (each.to(state.dtype, memory_format=torch.channels_last) for each in evidence)
        state = F.leaky_relu(self.read(joined(state.tanh(), *alike)) + context, 0.1, inplace=True)
        for each in self.think:
            state = state + each(state)
        return state

    def survey(self, level: Level, grey: Tensor) -> Any:
        """What is worked out once for all passes."""
        raise NotImplementedError

    def propose(
        self, level: Level, survey: Any, flow: Tensor, smoothing: Tensor
    ) -> tuple[Tensor, Tensor]:
        """B×K×2×h×w further moves, and hints of their worth."""
        raise NotImplementedError

    def combine(self, step: Tensor, moves: Tensor, choice: Tensor) -> Tensor:
        """The whole change of the flow, from the usual step and the moves."""
        raise NotImplementedError


class Searcher(Refiner):
    """For the coarse levels. A cell may jump to a neighbour's flow, or to its best match of all."""

    def __init__(self, width: int) -> None:
        offers = len(_NEIGHBOURS) + 1
        super().__init__(width, width, (1, 2, 4), hints=3 * offers + 1, choices=offers)
        self.far_sharpness = nn.Parameter(torch.tensor(3.5))

    def survey(self, level: Level, grey: Tensor) -> tuple[Tensor, Tensor]:
        return level.best_match(self.far_sharpness.float().exp())

    def propose(
        self, level: Level, survey: Any, flow: Tensor, smoothing: Tensor
    ) -> tuple[Tensor, Tensor]:
        match, doubt = survey
        offers = torch.stack([*_shifted(flow, _NEIGHBOURS), match], 1)
        moves = offers - flow[:, None]
        sizes = _bounded(torch.cat([moves.detach().flatten(1, 2), doubt], 1))
        return moves, torch.cat([sizes, 2 * level.scores(offers.detach())], 1)

    def combine(self, step: Tensor, moves: Tensor, choice: Tensor) -> Tensor:
        shares = F.pad(choice - 1, (0, 0, 0, 0, 1, 0)).softmax(1)  # the first is for staying
        return (shares[:, :, None] * torch.cat([step[:, None], moves], 1)).sum(1)


class Polisher(Refiner):
    """For the finest level. It also looks at the pixels themselves."""

    def __init__(self, width: int, above: int) -> None:
        super().__init__(width, above, (1, 2), hints=10, choices=2)

    def survey(self, level: Level, grey: Tensor) -> Patches:
        return Patches(*grey.unflatten(0, (2, -1)))

    def propose(
        self, level: Level, survey: Any, flow: Tensor, smoothing: Tensor
    ) -> tuple[Tensor, Tensor]:
        steps, worth = survey.steps(flow, level.in_grid_units(flow))
        hints = _bounded(torch.cat([8 * steps, 8 * smoothing, worth], 1))
        return steps.clamp(-0.5, 0.5).unflatten(1, (2, 2)), hints

    def combine(self, step: Tensor, moves: Tensor, choice: Tensor) -> Tensor:
        # Damped steps fall short, so they may be taken up to twice.
        return step + (2 * choice.sigmoid()[:, :, None] * moves).sum(1)


def _in_fp32(flow: Tensor) -> torch.autocast:
    return torch.autocast(flow.device.type, enabled=False)


def _shifted(flow: Tensor, shifts: Sequence[tuple[int, int]]) -> list[Tensor]:
    reach = max(abs(step) for shift in shifts for step in shift)
    padded, (height, width) = F.pad(flow, (reach,) * 4, mode="replicate"), flow.shape[-2:]
    return [padded[..., reach + y :, reach + x :][..., :height, :width] for x, y in shifts]


def _bounded(cells: Tensor) -> Tensor:
    """So that no size of motion is outside the range that training has seen."""
    return 2 * F.softsign(cells)
