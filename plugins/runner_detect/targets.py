"""A dataset's items, and the targets that they become."""

from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from runner import UserError, as_rgb

#: A row of objects is a box, and then these. In a target, rows of class −1 are padding.
CLASS, CROWD = 4, 5
#: Targets are padded to a multiple of this, so that they stack. A fuller one is run apart.
_ROWS = 512


class AnnotatedImage(NamedTuple):
    """A picture with N×6 objects in its pixels, or None if it has no labels."""

    picture: Image.Image
    objects: Tensor | None


def parse_item(item: Any, classes: int | None) -> AnnotatedImage:
    """From a picture alone, or a picture and N×5 or N×6 objects."""
    picture, given = item if isinstance(item, tuple | list) and len(item) == 2 else (item, None)
    if given is None:
        return AnnotatedImage(as_rgb(picture), None)
    try:
        objects = torch.tensor(np.asarray(given, np.float32))
    except (TypeError, ValueError):
        objects = torch.zeros(1)
    objects = objects if objects.numel() else torch.zeros(0, 6)
    if objects.ndim != 2 or objects.shape[1] not in (5, 6) or not objects.isfinite().all():
        raise UserError("objects are N×5 numbers: left, top, right and bottom in pixels, and class")
    labels = objects[:, CLASS]
    if (wrong := labels[(labels < 0) | (labels % 1 > 0) | (labels >= (classes or np.inf))]).numel():
        raise UserError(f"a class is a place in the dataset's `classes`, not {wrong[0]:g}")
    if (objects[:, 2:4] < objects[:, :2]).any():
        raise UserError("a box ends before it starts; give left, top, right and bottom, not a size")
    if objects.shape[1] == 5 and objects[:, :4].max() <= 1:
        raise UserError("all boxes lie within the first pixel; give pixels, not shares")
    return AnnotatedImage(
        as_rgb(picture), torch.nn.functional.pad(objects, (0, 6 - objects.shape[1]))
    )


def pad_objects(objects: Tensor) -> Tensor:
    target = objects.new_zeros(max(-(-len(objects) // _ROWS), 1) * _ROWS, 6)
    target[:, CLASS] = -1
    target[: len(objects)] = objects
    return target


def unpad_objects(target: Tensor) -> Tensor:
    return target[target[:, CLASS] >= 0]
