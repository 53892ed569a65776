"""Checks a dataset's items, and pads their objects into targets that can be stacked."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from runner import UserError, as_rgb

#: The columns of an object's class and crowd flag, after its box. Rows of class −1 are padding.
CLASS, CROWD = 4, 5
#: Targets are padded to a multiple of this many rows. Longer targets go in a separate batch.
_PAD_TO = 512


class AnnotatedImage(NamedTuple):
    """An image and its N×6 objects (box in pixels, class, crowd flag), or None if unlabelled."""

    image: Image.Image
    objects: Tensor | None


def parse_item(item: Any, num_classes: int | None) -> AnnotatedImage:
    """Check a dataset item, `image` or `(image, objects)`, and convert it to an `AnnotatedImage`.

    `objects` is N×5 (left, top, right, bottom, class), or N×6 with a crowd flag.
    """
    image, given = item if isinstance(item, tuple | list) and len(item) == 2 else (item, None)
    if given is None:
        return AnnotatedImage(as_rgb(image), None)
    try:
        objects = torch.tensor(np.asarray(given, np.float32))
    except (TypeError, ValueError):
        objects = torch.zeros(1)  # The shape check below raises the error.
    if not objects.numel():
        objects = torch.zeros(0, 6)
    if objects.ndim != 2 or objects.shape[1] not in (5, 6) or not objects.isfinite().all():
        raise UserError("objects must be N×5: left, top, right and bottom in pixels, and class")
    labels = objects[:, CLASS]
    invalid = labels[(labels < 0) | (labels % 1 > 0) | (labels >= (num_classes or math.inf))]
    if invalid.numel():
        raise UserError(f"a class must be an index into `classes`, not {invalid[0]:g}")
    if (objects[:, 2:4] < objects[:, :2]).any():
        raise UserError("a box ends before it starts; give left, top, right and bottom, not a size")
    if objects.shape[1] == 5 and objects[:, :4].max() <= 1:
        raise UserError("all boxes lie within the first pixel; give pixels, not fractions")
    return AnnotatedImage(as_rgb(image), F.pad(objects, (0, 6 - objects.shape[1])))


def pad_objects(objects: Tensor) -> Tensor:
    """Append padding rows to N×6 objects, so that the targets of a batch have one shape."""
    target = objects.new_zeros(max(math.ceil(len(objects) / _PAD_TO), 1) * _PAD_TO, 6)
    target[:, CLASS] = -1
    target[: len(objects)] = objects
    return target


def unpad_objects(target: Tensor) -> Tensor:
    """Remove the padding rows from one image's target."""
    return target[target[:, CLASS] >= 0]
