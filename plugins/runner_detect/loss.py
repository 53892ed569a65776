"""YOLO's loss, with GIoU for the boxes."""

from collections.abc import Sequence
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner import between
from runner_detect.boxes import box_sizes, giou, iou, to_corners
from runner_detect.heads import CLASSES, OBJECTNESS, Head, decode_boxes
from runner_detect.targets import CLASS, CROWD

Gain = Annotated[float, between(0, 1e6)]


class YoloLoss(nn.Module):
    """YOLO's loss: GIoU for the boxes, and binary cross-entropy for objectness and classes.

    Args:
        giou_gain: The weight of 1 - GIoU, averaged over an image's matched anchors.
        objectness_gain: The weight of the objectness loss, averaged over each head's anchors.
        class_gain: The weight of the class loss, summed over classes and averaged over the
            matched anchors.
        anchor_iou: An object is matched with its best anchor, and with every other anchor whose
            IoU with the object, by width and height alone, is above this value.
        focal_gamma: The gamma of the focal loss (Lin et al., 2017); 0 is plain cross-entropy.
    """

    def __init__(
        self,
        giou_gain: Gain = 4.0,
        objectness_gain: Gain = 30.0,
        class_gain: Gain = 0.5,
        anchor_iou: Annotated[float, between(0, 1)] = 0.2,
        focal_gamma: Annotated[float, between(0, 10)] = 0.0,
    ) -> None:
        super().__init__()
        self._gains = {"GIoU": giou_gain, "objectness": objectness_gain, "class": class_gain}
        self._anchor_iou, self._gamma = anchor_iou, focal_gamma
        self._giou_ratio = 0.0

    def training_progressed(self, fraction: float) -> None:
        """Schedule the objectness target, given the `fraction` of training that is done.

        A matched anchor's target moves from 1 to its box's GIoU over the first half of training.
        """
        self._giou_ratio = min(2 * fraction, 1.0)

    def forward(self, heads: Sequence[Head], target: Tensor) -> dict[str, Tensor]:
        is_object = (target[..., CLASS] >= 0) & (target[..., CROWD] == 0)
        images, rows = is_object.nonzero().unbind(1)
        objects = target[images, rows]
        matches = match_anchors(heads, box_sizes(objects), self._anchor_iou)
        # Each image has the same weight, so that a batch can be split over devices and steps.
        counts = target.new_zeros(len(target)).index_add(0, images, matches.sum(1).to(target))
        weights = 1 / (counts[images] * len(target))
        matches_by_head = matches.split([len(head["anchors"]) for head in heads], 1)
        terms = torch.zeros(3, device=target.device)
        for head, head_matches in zip(heads, matches_by_head, strict=True):
            matched, anchors = head_matches.nonzero().unbind(1)
            outside_crowds = ~_crowd_cells(head, target)
            terms = terms + self._head_losses(
                head, images[matched], anchors, objects[matched], weights[matched], outside_crowds
            )
        losses = {
            name: gain * term for (name, gain), term in zip(self._gains.items(), terms, strict=True)
        }
        return {"YOLO": torch.stack(list(losses.values())).sum(), **losses}

    def _head_losses(
        self,
        head: Head,
        images: Tensor,
        anchors: Tensor,
        objects: Tensor,
        weights: Tensor,
        outside_crowds: Tensor,
    ) -> Tensor:
        """Return one head's box, objectness and class losses.

        `images` (batch indices), `anchors` (anchor indices), `objects` and `weights` have one row
        for each matched pair of an object and an anchor.
        """
        logits, boxes = head["logits"], objects[:, :4]
        cells, flat = locate(head, images, anchors, boxes)
        matched = logits[images, cells[:, 1], cells[:, 0], anchors]
        gious = giou(decode_boxes(head, matched, cells, head["anchors"][anchors]), boxes)

        # Validation always uses the GIoU as the target, so that its losses are comparable.
        giou_ratio = self._giou_ratio if self.training else 1
        quality = 1 + giou_ratio * (gious.detach().clamp(min=0) - 1)
        objectness = logits[..., OBJECTNESS]
        target = objectness.new_zeros(objectness.numel()).scatter_reduce(0, flat, quality, "amax")
        target = target.view(objectness.shape)
        objectness_loss = self._bce(objectness, target) * (outside_crowds[..., None] | (target > 0))

        class_logits = matched[:, CLASSES]
        one_hot = F.one_hot(objects[:, CLASS].long(), class_logits.shape[1]).to(class_logits)
        class_loss = self._bce(class_logits, one_hot).sum(1)
        return torch.stack([(1 - gious) @ weights, objectness_loss.mean(), class_loss @ weights])

    def _bce(self, logits: Tensor, target: Tensor) -> Tensor:
        """Compute elementwise binary cross-entropy, with the focal factor if gamma is set."""
        loss = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        if not self._gamma:
            return loss
        # The clamp avoids zero, where the gradient of a power below 1 is infinite.
        return loss * (target - logits.sigmoid()).abs().clamp(min=1e-6) ** self._gamma


def match_anchors(heads: Sequence[Head], sizes: Tensor, min_iou: float) -> Tensor:
    """Match objects to anchors by width and height, as an objects×anchors boolean matrix."""
    anchors = torch.cat([head["anchors"] for head in heads])
    origin = sizes.new_zeros(2)
    ious = iou(to_corners(origin, sizes)[:, None], to_corners(origin, anchors))
    return (ious > min_iou).scatter(1, ious.argmax(1, keepdim=True), True)


def locate(head: Head, images: Tensor, anchors: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return each box's cell as (column, row), and its index among the head's flattened anchors."""
    _, height, width, num_anchors, _ = head["logits"].shape
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    cells = (centres / head["stride"]).long().clamp(min=0)
    cells = cells.minimum(cells.new_tensor([width - 1, height - 1]))
    return cells, ((images * height + cells[:, 1]) * width + cells[:, 0]) * num_anchors + anchors


def _crowd_cells(head: Head, target: Tensor) -> Tensor:
    """Return a B×rows×columns mask of the cells inside crowd boxes.

    A crowd holds objects that have no boxes of their own, so it must not count as background.
    """
    height, width = head["logits"].shape[1:3]
    left, top, right, bottom = (target[..., :4] / head["stride"].repeat(2))[..., None].unbind(2)
    x, y = (torch.arange(n, device=target.device) + 0.5 for n in (width, height))
    in_columns = ((left <= x) & (x <= right)) * target[..., CROWD, None]
    in_rows = ((top <= y) & (y <= bottom)).to(in_columns)
    return in_rows.transpose(1, 2) @ in_columns > 0
