"""A loss that needs no labels: frame 2, pulled back by the flow, should look like frame 1."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runner import Rule, at_least, between
from runner_flow.inference.occlusion import loses_its_place
from runner_flow.losses import Output, end_point_error
from runner_flow.ops import warp
from runner_flow.predictions import Predictions

Side = Annotated[int, Rule("odd, from 3 to 15", lambda side: side % 2 == 1 and 3 <= side <= 15)]


class PhotometricLoss(nn.Module):
    """Census and edge-aware smoothness, without labels (after Meister, Hur and Roth, AAAI 2018).

    Args:
        patch: The side of the patches that are compared.
        smoothness: The weight of the flow's smoothness.
        order: 1 prefers constant flow, and 2 flow that changes steadily, as on a road.
        edges: How readily an edge in frame 1 excuses one in the flow.
        occlusion: Leave out pixels that go out of view, or behind others that match better.
        gamma: What each of a model's earlier predictions weighs, as a share of the next.
    """

    needs_target = False
    reads_all_predictions = True

    def __init__(
        self,
        patch: Side = 7,
        smoothness: Annotated[float, at_least(0)] = 2.0,
        order: Literal[1, 2] = 1,
        edges: Annotated[float, at_least(0)] = 50.0,
        occlusion: bool = True,
        gamma: Annotated[float, between(0, 1)] = 0.8,
    ) -> None:
        super().__init__()
        self.patch, self.smoothness, self.order = patch, smoothness, order
        self.edges, self.occlusion, self.gamma = edges, occlusion, gamma

    def forward(
        self, output: Output, target: Tensor | None, inputs: Tensor, valid: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Labels, if there are any, serve only to log the EPE."""
        given = Predictions([output]) if isinstance(output, Tensor) else Predictions.of(output)
        flows = [given.at_full_size(n, *inputs.shape[-2:]) for n in range(len(given))]
        terms = []
        for flow, predicted in zip(flows, given, strict=True):
            # A coarse prediction is judged on coarse frames, where it sees further.
            factor = max(round(given[0].shape[-1] / predicted.shape[-1]), 1)
            first, second, flow = (
                F.avg_pool2d(each, factor, ceil_mode=True) for each in (*inputs.unbind(2), flow)
            )
            terms.append(self._terms(first, second, flow / factor))
        weights = self.gamma ** torch.arange(len(terms), device=inputs.device, dtype=inputs.dtype)
        census, roughness = weights @ torch.stack(terms) / weights.sum()
        losses = {"Photometric": census + self.smoothness * roughness}
        losses |= {"census": census, "roughness": roughness}
        return losses | (
            {} if target is None else {"EPE": end_point_error(flows[0], target, valid)}
        )

    def _terms(self, first: Tensor, second: Tensor, flow: Tensor) -> Tensor:
        grey, other = first.mean(1, keepdim=True), second.mean(1, keepdim=True)
        compare = partial(census_distance, grey, patch=self.patch)
        # Computed again for the gradient: kept, RAFT's twelve would take 0.8 GB for each crop.
        mismatch = checkpoint(compare, warp(other, flow), use_reentrant=False)
        seen = ~loses_its_place(flow, mismatch) if self.occlusion else torch.ones_like(mismatch)
        # A root, so that pixels that cannot match do not drown the others.
        penalty = (mismatch + 0.01) ** 0.4
        # One more pixel at the worst, or a flow that leaves the frame would have no loss at all.
        worst = self.patch**0.8
        census = ((penalty * seen).sum((1, 2, 3)) + worst) / (seen.sum((1, 2, 3)) + 1)
        return torch.stack([census.mean(), roughness(flow, first, self.order, self.edges)])


def census_distance(first: Tensor, second: Tensor, patch: int) -> Tensor:
    """Of two grey B×1×H×W pictures: about how many of each pixel's neighbours are brighter than
    it in one and not in the other. So a change of lighting hardly counts."""
    total = torch.zeros_like(first)
    for ours, theirs in zip(_census(first, patch), _census(second, patch), strict=True):
        squared = (ours - theirs).square()
        total = total + (squared / (0.1 + squared)).sum(1, keepdim=True)
    return total


def _census(grey: Tensor, patch: int) -> Iterator[Tensor]:
    """A soft sign of each neighbour's contrast, for one row of the patch at a time."""
    height, width = grey.shape[2:]
    padded = F.pad(grey, [patch // 2] * 4, mode="replicate")
    across = torch.cat([padded[..., left : left + width] for left in range(patch)], 1)
    for top in range(patch):
        contrast = across[:, :, top : top + height] - grey
        yield contrast * (0.81 + contrast.square()).rsqrt()


def roughness(flow: Tensor, frame: Tensor, order: int, edges: float) -> Tensor:
    """The mean change of the flow from pixel to pixel, which counts less at the frame's edges."""
    total = flow.new_zeros(())
    for axis in (axis for axis in (2, 3) if flow.shape[axis] > order):
        steps = frame.diff(dim=axis).abs().mean(1, keepdim=True) / 255
        excuse = (-edges * steps.unfold(axis, order, 1).sum(-1)).exp()
        total = total + (excuse * flow.diff(order, axis).abs()).mean() / 2
    return total
