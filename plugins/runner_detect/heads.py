"""Decodes a YOLO model's output maps into boxes, and selects the detections among them."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from runner import UserError, hooks_of
from runner_detect.boxes import nms, to_corners
from runner_detect.hooks import DetectionModelHooks

#: The columns of one anchor's logits.
CENTRE, SIZE, OBJECTNESS, CLASSES = slice(0, 2), slice(2, 4), 4, slice(5, None)
_MAX_LOG_SIZE = 10.0
_MAX_NMS_CANDIDATES = 30_000
_INITIAL_OBJECTNESS = 0.01


class Head(TypedDict):
    """The output of one YOLO head, with the anchors and stride that decode it into boxes.

    `logits` is B×rows×columns×anchors×(5 + classes): x, y, width, height, objectness and classes.
    """

    logits: Tensor
    anchors: Tensor
    stride: Tensor
    scale_xy: float


def init_head_biases(layer: nn.Conv2d, num_anchors: int) -> None:
    """Initialise a head's biases so that objectness and class probabilities start low.

    Few cells hold an object, so starting at 0.5 would swamp the gradients of the first steps.
    """
    assert layer.bias is not None
    biases = layer.bias.detach().view(num_anchors, -1)
    biases[:, OBJECTNESS] = math.log(_INITIAL_OBJECTNESS / (1 - _INITIAL_OBJECTNESS))
    biases[:, CLASSES] = -math.log(max(biases.shape[1] - 6, 1))


def split_heads(
    model: nn.Module, maps: Any, input_size: Sequence[int], num_classes: int | None
) -> list[Head]:
    """Check a YOLO model's output maps, and return a `Head` (logits, anchors, stride) for each."""
    hooks = hooks_of(model, DetectionModelHooks)
    anchors, scales = hooks.anchors, hooks.scale_xy
    name = f"--model {type(model).__name__}"
    if not isinstance(maps, list | tuple):
        raise UserError(f"{name}: it must return a list of maps, not a {type(maps).__name__}")
    try:
        anchors = [torch.as_tensor(sizes) for sizes in anchors]
    except (TypeError, ValueError, RuntimeError):
        anchors = []
    if [sizes.shape[1:] for sizes in anchors] != [(2,)] * len(maps):
        raise UserError(
            f"{name}: its attribute `anchors` needs a list of (width, height) for each of its "
            f"{len(maps)} maps, like [[(30, 60), (60, 45)]] for one"
        )
    if scales is None:
        scales = [1.0] * len(maps)
    heads: list[Head] = []
    for output, sizes, scale in zip(maps, anchors, scales, strict=True):
        per_anchor = 5 + (num_classes or max(output.shape[1] // len(sizes) - 5, 1))
        channels = len(sizes) * per_anchor
        if output.ndim != 4 or output.shape[1] != channels:
            raise UserError(
                f"{name}: a map is {tuple(output.shape)}, not B×{channels}×h×w: 5 + classes for "
                "each anchor. A parameter `num_classes` receives the class count"
            )
        logits = output.float().permute(0, 2, 3, 1).unflatten(3, (len(sizes), per_anchor))
        height, width = output.shape[2:]
        stride = logits.new_tensor([input_size[1] / width, input_size[0] / height])
        heads.append(Head(logits=logits, anchors=sizes.to(logits), stride=stride, scale_xy=scale))
    return heads


def decode_boxes(head: Head, logits: Tensor, cells: Tensor, anchors: Tensor) -> Tensor:
    """Decode logits into (left, top, right, bottom) boxes in input pixels.

    `cells` holds each box's grid cell as (column, row), and `anchors` its anchor's (width, height).
    """
    scale = head["scale_xy"]
    centres = (logits[..., CENTRE].sigmoid() * scale - (scale - 1) / 2 + cells) * head["stride"]
    return to_corners(centres, logits[..., SIZE].clamp(max=_MAX_LOG_SIZE).exp() * anchors)


def decode_heads(heads: Sequence[Head]) -> Tensor:
    """Decode every anchor into B×N×(5 + classes): box, objectness and class probabilities.

    The N rows are ordered by head, row, column and anchor.
    """
    decoded = []
    for head in heads:
        logits = head["logits"]
        rows, columns = (torch.arange(n, device=logits.device) for n in logits.shape[1:3])
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)[:, :, None]
        boxes = decode_boxes(head, logits, cells, head["anchors"])
        decoded.append(torch.cat([boxes, logits[..., OBJECTNESS:].sigmoid()], -1).flatten(1, 3))
    return torch.cat(decoded, 1)


def select_detections(
    decoded: Tensor, score_threshold: float, nms_iou: float, max_detections: int
) -> Tensor:
    """Select detections from the output of `decode_heads`, with a score threshold and NMS.

    Returns B×max_detections×6 (box, score, class), best first, padded with zeros. One box may be
    returned for several classes.
    """
    detections = decoded.new_zeros(len(decoded), max_detections, 6)
    for output, rows in zip(detections, decoded, strict=True):
        rows = rows[(rows[:, OBJECTNESS] > score_threshold) & rows[:, :4].isfinite().all(1)]
        scores = rows[:, CLASSES] * rows[:, OBJECTNESS, None]
        indices, classes = (scores > score_threshold).nonzero().unbind(1)
        best, order = scores[indices, classes].topk(min(len(indices), _MAX_NMS_CANDIDATES))
        boxes, classes = rows[indices[order], :4], classes[order]
        kept = nms(boxes, classes, nms_iou, max_detections)
        output[: len(kept)] = torch.column_stack([boxes, best, classes])[kept]
    return detections
