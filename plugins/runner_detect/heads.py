"""From a model's maps to boxes, and from those to detections."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from runner import UserError
from runner_detect.boxes import nms, to_corners

#: Where each of an anchor's values is; its classes follow.
CENTRE, SIZE, OBJECTNESS, CLASSES = slice(0, 2), slice(2, 4), 4, slice(5, None)
_LARGEST_EXPONENT = 10.0
_MOST_CANDIDATES = 30_000
_FIRST_OBJECTNESS = 0.01


class Head(TypedDict):
    """One scale's logits of B×rows×columns×anchors×(5 + classes), and how to read them."""

    logits: Tensor
    anchors: Tensor
    stride: Tensor
    scale_xy: float


def init_head_biases(layer: nn.Conv2d, anchors: int) -> None:
    """Few cells hold an object. Starting at even odds would swamp the first steps' gradients."""
    assert layer.bias is not None
    biases = layer.bias.detach().view(anchors, -1)
    biases[:, OBJECTNESS] = math.log(_FIRST_OBJECTNESS / (1 - _FIRST_OBJECTNESS))
    biases[:, CLASSES] = -math.log(max(biases.shape[1] - 6, 1))


def split_heads(
    model: nn.Module, maps: Any, size: Sequence[int], classes: int | None
) -> list[Head]:
    anchors: Any = getattr(model, "anchors", None)
    name = f"--model {type(model).__name__}"
    if not isinstance(maps, list | tuple):
        raise UserError(f"{name}: a detector returns a list of maps, not a {type(maps).__name__}")
    try:
        anchors = [torch.as_tensor(pairs) for pairs in anchors]
    except (TypeError, ValueError, RuntimeError):
        anchors = []
    if [pairs.shape[1:] for pairs in anchors] != [(2,)] * len(maps):
        raise UserError(
            f"{name}: its attribute `anchors` needs a list of (width, height) for each of its "
            f"{len(maps)} maps, like [[(30, 60), (60, 45)]] for one"
        )
    heads: list[Head] = []
    scales: Any = getattr(model, "scale_xy", [1.0] * len(maps))
    for each, pairs, scale in zip(maps, anchors, scales, strict=True):
        values = 5 + (classes or max(each.shape[1] // len(pairs) - 5, 1))
        if each.ndim != 4 or each.shape[1] != len(pairs) * values:
            raise UserError(
                f"{name}: a map is {tuple(each.shape)}, and not B×{len(pairs) * values}×h×w: "
                "5 + classes for each anchor. A parameter `num_classes` gets their count"
            )
        logits = each.float().permute(0, 2, 3, 1).unflatten(3, (len(pairs), values))
        stride = logits.new_tensor([size[1] / each.shape[3], size[0] / each.shape[2]])
        heads.append(Head(logits=logits, anchors=pairs.to(logits), stride=stride, scale_xy=scale))
    return heads


def decode(head: Head, logits: Tensor, cells: Tensor, anchors: Tensor) -> Tensor:
    """Boxes in the input's pixels. `cells` are columns and rows."""
    scale = head["scale_xy"]
    centres = (logits[..., CENTRE].sigmoid() * scale - (scale - 1) / 2 + cells) * head["stride"]
    return to_corners(centres, logits[..., SIZE].clamp(max=_LARGEST_EXPONENT).exp() * anchors)


def decode_heads(heads: Sequence[Head]) -> Tensor:
    """B×N×(5 + classes): box, objectness and each class's chance; by head, row, column, anchor."""
    found = []
    for head in heads:
        logits = head["logits"]
        rows, columns = (torch.arange(n, device=logits.device) for n in logits.shape[1:3])
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)[:, :, None]
        boxes = decode(head, logits, cells, head["anchors"])
        found.append(torch.cat([boxes, logits[..., OBJECTNESS:].sigmoid()], -1).flatten(1, 3))
    return torch.cat(found, 1)


def select_detections(found: Tensor, least_score: float, overlap: float, most: int) -> Tensor:
    """B×most×6, best first. A box may stand for several classes."""
    chosen = found.new_zeros(len(found), most, 6)
    for rows, each in zip(chosen, found, strict=True):
        each = each[(each[:, OBJECTNESS] > least_score) & each[:, :4].isfinite().all(1)]
        scores = each[:, CLASSES] * each[:, OBJECTNESS, None]
        places, classes = (scores > least_score).nonzero().unbind(1)
        best, order = scores[places, classes].topk(min(len(places), _MOST_CANDIDATES))
        boxes, classes = each[places[order], :4], classes[order]
        kept = nms(boxes, classes, overlap, most)
        rows[: len(kept)] = torch.column_stack([boxes, best, classes])[kept]
    return chosen
