"""An unsupervised loss: frame 2, warped back by the flow, should look like frame 1."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runner import Rule, at_least, between
from runner_flow.inference.occlusion import collision_occlusion
from runner_flow.losses import Output, end_point_error
from runner_flow.ops import warp
from runner_flow.predictions import as_predictions

Side = Annotated[int, Rule("odd, from 3 to 15", lambda side: side % 2 == 1 and 3 <= side <= 15)]


class PhotometricLoss(nn.Module):
    """Unsupervised census loss with edge-aware smoothness (Meister, Hur and Roth, AAAI 2018).

    Args:
        patch: The side of the patches that are compared.
        smoothness: The weight of the smoothness term.
        order: The order of the smoothness term: 1 prefers constant flow, and 2 flow that changes
            linearly, as on a road.
        edges: How strongly an edge in frame 1 reduces the smoothness penalty.
        occlusion: Ignore pixels that leave the frame, or move behind pixels that match better.
        gamma: The weight of each of a model's predictions relative to the next.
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
        """Compute the loss. A target, if there is one, is only used to log the EPE."""
        predictions = as_predictions(output)
        flows = [predictions.at_full_size(n, *inputs.shape[-2:]) for n in range(len(predictions))]
        pair, terms = inputs.unbind(2)[-2:], []
        for flow, predicted in zip(flows, predictions, strict=True):
            # Score a coarse prediction on downscaled frames, where gradients reach further.
            factor = max(round(predictions[0].shape[-1] / predicted.shape[-1]), 1)
            first, second, flow = (
                F.avg_pool2d(each, factor, ceil_mode=True) for each in (*pair, flow)
            )
            terms.append(self._terms(first, second, flow / factor))
        weights = self.gamma ** torch.arange(len(terms), device=inputs.device, dtype=inputs.dtype)
        census, roughness = weights @ torch.stack(terms) / weights.sum()
        losses = {"Photometric": census + self.smoothness * roughness}
        losses |= {"census": census, "roughness": roughness}
        if target is not None:
            losses["EPE"] = end_point_error(flows[0], target, valid)
        return losses

    def _terms(self, first: Tensor, second: Tensor, flow: Tensor) -> Tensor:
        """Return the tensor [census loss, smoothness loss] for one flow between two frames."""
        grey, other = first.mean(1, keepdim=True), second.mean(1, keepdim=True)
        compare = partial(census_distance, grey, patch=self.patch)
        # Checkpointing saves memory: RAFT's twelve iterations would keep 0.8 GB per crop.
        mismatch = checkpoint(compare, warp(other, flow), use_reentrant=False)
        if self.occlusion:
            visible = ~collision_occlusion(flow, mismatch)
        else:
            visible = torch.ones_like(mismatch)
        # A robust penalty, so that pixels without a match do not dominate.
        penalty = (mismatch + 0.01) ** 0.4
        # Add one worst-case pixel. Otherwise a flow that leaves the frame would have zero loss.
        worst = self.patch**0.8
        census = ((penalty * visible).sum((1, 2, 3)) + worst) / (visible.sum((1, 2, 3)) + 1)
        return torch.stack([census.mean(), roughness(flow, first, self.order, self.edges)])


def census_distance(first: Tensor, second: Tensor, patch: int) -> Tensor:
    """Compute the soft census distance at each pixel of two grey B×1×H×W images.

    It is roughly the number of neighbours that are brighter than the pixel in only one of the
    images, so a change of lighting hardly affects it.
    """
    total = torch.zeros_like(first)
    for signs1, signs2 in zip(_census(first, patch), _census(second, patch), strict=True):
        squared = (signs1 - signs2).square()
        total = total + (squared / (0.1 + squared)).sum(1, keepdim=True)
    return total


def _census(grey: Tensor, patch: int) -> Iterator[Tensor]:
    """Yield the soft census transform of a B×1×H×W image, as B×patch×H×W for each patch row.

    Each value is the soft sign of a neighbour's brightness minus the centre pixel's.
    """
    height, width = grey.shape[2:]
    padded = F.pad(grey, [patch // 2] * 4, mode="replicate")
    shifted = torch.cat([padded[..., left : left + width] for left in range(patch)], 1)
    for top in range(patch):
        contrast = shifted[:, :, top : top + height] - grey
        yield contrast * (0.81 + contrast.square()).rsqrt()


def roughness(flow: Tensor, frame: Tensor, order: int, edges: float) -> Tensor:
    """Compute the edge-aware smoothness loss: the flow's mean gradient, damped at image edges."""
    total = flow.new_zeros(())
    for axis in (2, 3):
        if flow.shape[axis] <= order:
            continue
        steps = frame.diff(dim=axis).abs().mean(1, keepdim=True) / 255
        edge_weight = (-edges * steps.unfold(axis, order, 1).sum(-1)).exp()
        total = total + (edge_weight * flow.diff(order, axis).abs()).mean() / 2
    return total
