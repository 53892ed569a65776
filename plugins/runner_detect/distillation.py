"""Distilling a detector: the teacher's candidate boxes are soft labels for the student.

They are matched to the student's anchors as true objects are. So the two models may differ in their
anchors, strides and image size.
"""

from collections.abc import Sequence
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner import UserError, between
from runner_detect.boxes import box_sizes, giou
from runner_detect.heads import CLASSES, OBJECTNESS, Head, decode_boxes
from runner_detect.loss import Gain, locate, match_anchors

_MAX_CANDIDATES = 300


def best_candidates(decoded: Tensor) -> Tensor:
    """Keep each image's rows of `decode_heads` with the highest objectness, without NMS."""
    count = min(decoded.shape[1], _MAX_CANDIDATES)
    best = decoded[..., OBJECTNESS].topk(count).indices
    return decoded.take_along_dim(best[..., None], 1)


class YoloDistillLoss(nn.Module):
    """YOLO's loss with a teacher's objectness, class probabilities and boxes as the target.

    Boxes and classes count in proportion to the teacher's objectness, since they mean nothing on
    the background (Mehta and Ozturk, 2018).

    Args:
        giou_gain: The weight of 1 - GIoU.
        objectness_gain: The weight of the objectness loss, averaged over each head's anchors.
        class_gain: The weight of the class loss, summed over classes.
        anchor_iou: A box is matched with its best anchor, and with every other anchor whose IoU
            with it, by width and height alone, is above this value.
    """

    def __init__(
        self,
        giou_gain: Gain = 4.0,
        objectness_gain: Gain = 30.0,
        class_gain: Gain = 0.5,
        anchor_iou: Annotated[float, between(0, 1)] = 0.2,
    ) -> None:
        super().__init__()
        self._gains = {"GIoU": giou_gain, "objectness": objectness_gain, "class": class_gain}
        self._anchor_iou = anchor_iou

    def forward(self, heads: Sequence[Head], target: Tensor) -> dict[str, Tensor]:
        """`target` is B×N×(5 + classes): each candidate's box, objectness and probabilities."""
        if target.shape[-1] != heads[0]["logits"].shape[-1]:
            raise UserError("YoloDistillLoss needs a teacher with the student's classes")
        candidates = target.flatten(0, 1)
        images = torch.arange(len(target), device=target.device).repeat_interleave(target.shape[1])
        matches = match_anchors(heads, box_sizes(candidates), self._anchor_iou)
        matches_by_head = matches.split([len(head["anchors"]) for head in heads], 1)
        objectness, sums = target.new_zeros(()), target.new_zeros(len(target), 3)
        for head, head_matches in zip(heads, matches_by_head, strict=True):
            matched, anchors = head_matches.nonzero().unbind(1)
            head_objectness, head_sums = _head_losses(
                head, images[matched], anchors, candidates[matched]
            )
            objectness, sums = objectness + head_objectness, sums + head_sums
        # An image in which the teacher sees nothing must not count as if it held one object.
        boxes, classes = (sums[:, :2] / sums[:, 2:].clamp(min=1)).mean(0)
        terms = {"GIoU": boxes, "objectness": objectness, "class": classes}
        losses = {name: self._gains[name] * term for name, term in terms.items()}
        return {"YOLO": torch.stack(list(losses.values())).sum(), **losses}


def _head_losses(
    head: Head, images: Tensor, anchors: Tensor, candidates: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a head's objectness loss, and B×3 sums: box losses, class losses and their weights.

    The other arguments have one row for each matched pair of a candidate and an anchor.
    """
    logits, scores = head["logits"], candidates[:, OBJECTNESS]
    cells, flat = locate(head, images, anchors, candidates[:, :4])
    objectness = logits[..., OBJECTNESS].flatten()
    target = torch.zeros_like(objectness).scatter_reduce(0, flat, scores, "amax")
    # Of the candidates that fall on one anchor, only the surest gives its box and classes.
    weights = scores * (scores == target[flat])
    matched = logits[images, cells[:, 1], cells[:, 0], anchors]
    boxes = decode_boxes(head, matched, cells, head["anchors"][anchors])
    box_losses = 1 - giou(boxes, candidates[:, :4])
    class_losses = F.binary_cross_entropy_with_logits(
        matched[:, CLASSES], candidates[:, CLASSES], reduction="none"
    ).sum(1)
    rows = torch.stack([weights * box_losses, weights * class_losses, weights], 1)
    sums = logits.new_zeros(len(logits), 3).index_add(0, images, rows)
    return F.binary_cross_entropy_with_logits(objectness, target), sums
