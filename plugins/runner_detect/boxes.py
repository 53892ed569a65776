"""Boxes are left, top, right and bottom along the last dimension."""

import torch
from torch import Tensor

_TINY = 1e-9
#: Boxes that suppression compares with each other at once.
_BLOCK = 512


def to_corners(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def box_sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:4] - boxes[..., :2]


def iou(first: Tensor, second: Tensor) -> Tensor:
    overlap, union = _overlap_and_union(first, second)
    return overlap / union


def giou(first: Tensor, second: Tensor) -> Tensor:
    """The IoU, less the share of their hull that neither covers (Rezatofighi et al., 2019)."""
    overlap, union = _overlap_and_union(first, second)
    sides = first[..., 2:].maximum(second[..., 2:]) - first[..., :2].minimum(second[..., :2])
    hull = _area(sides) + _TINY
    return overlap / union - (hull - union) / hull


def _overlap_and_union(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    sides = first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])
    overlap = _area(sides.clamp(min=0))
    return overlap, _area(box_sizes(first)) + _area(box_sizes(second)) - overlap + _TINY


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def nms(boxes: Tensor, classes: Tensor, threshold: float, most: int) -> Tensor:
    """Greedy non-maximum suppression within each class: the places of the first `most` it keeps.

    The boxes come best first. A box stays unless a better one that stays overlaps it; applied to a
    whole block until nothing changes, that rule gives the greedy result (Zheng et al., 2020).
    """

    def hides(better: Tensor, worse: Tensor) -> Tensor:
        overlaps = iou(boxes[better, None], boxes[None, worse]) > threshold
        return overlaps & (classes[better, None] == classes[None, worse])

    kept = classes.new_zeros(0, dtype=torch.long)
    for block in torch.arange(len(boxes), device=boxes.device).split(_BLOCK):
        block = block[~hides(kept, block).any(0)]
        pairs, stays = hides(block, block).triu(1), torch.ones_like(block, dtype=torch.bool)
        while not torch.equal(stays, settled := ~pairs[stays].any(0)):
            stays = settled
        kept = torch.cat([kept, block[stays]])
        if len(kept) >= most:
            break
    return kept[:most]
