"""Box geometry and NMS. A box is (left, top, right, bottom) along the last dimension."""

import torch
from torch import Tensor

_EPS = 1e-9
#: The number of boxes that `nms` compares with each other at once.
_BLOCK_SIZE = 512


def to_corners(centres: Tensor, sizes: Tensor) -> Tensor:
    """Make boxes from their (x, y) centres and (width, height) sizes."""
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def box_sizes(boxes: Tensor) -> Tensor:
    """Return the (width, height) of each box."""
    return boxes[..., 2:4] - boxes[..., :2]


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Compute the intersection over union of two sets of boxes, with broadcasting."""
    intersection, union = _intersection_and_union(first, second)
    return intersection / union


def giou(first: Tensor, second: Tensor) -> Tensor:
    """Compute the generalised IoU (Rezatofighi et al., 2019), with broadcasting."""
    intersection, union = _intersection_and_union(first, second)
    sides = first[..., 2:].maximum(second[..., 2:]) - first[..., :2].minimum(second[..., :2])
    enclosing = _area(sides) + _EPS
    return intersection / union - (enclosing - union) / enclosing


def _intersection_and_union(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    sides = first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])
    intersection = _area(sides.clamp(min=0))
    return intersection, _area(box_sizes(first)) + _area(box_sizes(second)) - intersection + _EPS


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def nms(boxes: Tensor, classes: Tensor, iou_threshold: float, max_boxes: int) -> Tensor:
    """Run greedy non-maximum suppression within each class, and return the kept indices.

    The N×4 boxes must be sorted by score, best first. A box is dropped if its IoU with a better,
    kept box is above `iou_threshold`. That rule is applied to a block of boxes at once until
    nothing changes, which gives the greedy result (Cluster-NMS, Zheng et al., 2020).
    """

    def suppresses(better: Tensor, worse: Tensor) -> Tensor:
        overlaps = iou(boxes[better, None], boxes[None, worse]) > iou_threshold
        return overlaps & (classes[better, None] == classes[None, worse])

    kept = classes.new_zeros(0, dtype=torch.long)
    for block in torch.arange(len(boxes), device=boxes.device).split(_BLOCK_SIZE):
        block = block[~suppresses(kept, block).any(0)]
        pairs, keep = suppresses(block, block).triu(1), torch.ones_like(block, dtype=torch.bool)
        while not torch.equal(keep, updated := ~pairs[keep].any(0)):
            keep = updated
        kept = torch.cat([kept, block[keep]])
        if len(kept) >= max_boxes:
            break
    return kept[:max_boxes]
