"""YOLO's loss, with GIoU for the boxes."""

from collections.abc import Sequence
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner import between
from runner_detect.boxes import box_sizes, giou, iou, to_corners
from runner_detect.heads import CLASSES, OBJECTNESS, Head, decode
from runner_detect.targets import CLASS, CROWD

Gain = Annotated[float, between(0, 1e6)]


class YoloLoss(nn.Module):
    """Boxes by GIoU; objectness and classes by binary cross-entropy.

    Args:
        giou_gain: The weight of 1 - GIoU, as a mean over a picture's matched anchors.
        objectness_gain: That of the objectness, as a mean over each head's anchors.
        class_gain: That of the classes, as a sum over them and a mean over the matched anchors.
        anchor_iou: An object is matched with its best anchor, and with all whose shapes overlap
            its own by more than this.
        focal_gamma: Above 0, easy anchors and classes count less (Lin et al., 2017).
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
        self._giou_share = 0.0

    def training_progressed(self, share: float) -> None:
        """A matched anchor's objectness should be 1 at first, and its GIoU from halfway on."""
        self._giou_share = min(2 * share, 1.0)

    def forward(self, heads: Sequence[Head], target: Tensor) -> dict[str, Tensor]:
        pictures, rows = ((target[..., CLASS] >= 0) & (target[..., CROWD] == 0)).nonzero().unbind(1)
        objects = target[pictures, rows]
        matches = self._matches(heads, box_sizes(objects))
        # Each picture counts alike, so that a batch may be split over devices and steps.
        counts = target.new_zeros(len(target)).index_add(0, pictures, matches.sum(1).to(target))
        shares = 1 / (counts[pictures] * len(target))
        by_head = matches.split([len(head["anchors"]) for head in heads], 1)
        terms = torch.zeros(3, device=target.device)
        for head, matched in zip(heads, by_head, strict=True):
            which, anchors = matched.nonzero().unbind(1)
            counted = ~_in_crowds(head, target)
            terms = terms + self._terms(
                head, pictures[which], anchors, objects[which], shares[which], counted
            )
        gained = {
            name: gain * term for (name, gain), term in zip(self._gains.items(), terms, strict=True)
        }
        return {"YOLO": torch.stack([*gained.values()]).sum(), **gained}

    def _matches(self, heads: Sequence[Head], sizes: Tensor) -> Tensor:
        """Objects by the anchors of all heads."""
        anchors = torch.cat([head["anchors"] for head in heads])
        origin = sizes.new_zeros(2)
        fits = iou(to_corners(origin, sizes)[:, None], to_corners(origin, anchors))
        return (fits > self._anchor_iou).scatter(1, fits.argmax(1, keepdim=True), True)

    def _terms(
        self,
        head: Head,
        pictures: Tensor,
        anchors: Tensor,
        objects: Tensor,
        shares: Tensor,
        counted: Tensor,
    ) -> Tensor:
        logits, truth = head["logits"], objects[:, :4]
        _, height, width, count, _ = logits.shape
        centres = (truth[:, :2] + truth[:, 2:]) / 2
        cells = (centres / head["stride"]).long().clamp(min=0)
        cells = cells.minimum(cells.new_tensor([width - 1, height - 1]))
        places = ((pictures * height + cells[:, 1]) * width + cells[:, 0]) * count + anchors
        matched = logits[pictures, cells[:, 1], cells[:, 0], anchors]
        fits = giou(decode(head, matched, cells, head["anchors"][anchors]), truth)

        # Validation always asks for the GIoU, so that its losses compare.
        quality = 1 + (self._giou_share if self.training else 1) * (fits.detach().clamp(min=0) - 1)
        objectness = logits[..., OBJECTNESS]
        wanted = objectness.new_zeros(objectness.numel()).scatter_reduce(0, places, quality, "amax")
        wanted = wanted.view(objectness.shape)
        presence = self._entropy(objectness, wanted) * (counted[..., None] | (wanted > 0))
        chances = matched[:, CLASSES]
        classes = F.one_hot(objects[:, CLASS].long(), chances.shape[1]).to(chances)
        naming = self._entropy(chances, classes).sum(1)
        return torch.stack([(1 - fits) @ shares, presence.mean(), naming @ shares])

    def _entropy(self, logits: Tensor, wanted: Tensor) -> Tensor:
        entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        if not self._gamma:
            return entropy
        # Kept off zero, where a power below 1 has no gradient.
        return entropy * (wanted - logits.sigmoid()).abs().clamp(min=1e-6) ** self._gamma


def _in_crowds(head: Head, target: Tensor) -> Tensor:
    """B×rows×columns. A crowd holds objects that nobody has boxed, so it is no background."""
    height, width = head["logits"].shape[1:3]
    left, top, right, bottom = (target[..., :4] / head["stride"].repeat(2))[..., None].unbind(2)
    x, y = (torch.arange(n, device=target.device) + 0.5 for n in (width, height))
    across = ((left <= x) & (x <= right)) * target[..., CROWD, None]
    return ((top <= y) & (y <= bottom)).to(across).transpose(1, 2) @ across > 0
