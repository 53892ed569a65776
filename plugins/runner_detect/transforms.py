"""Image and box transforms: letterboxing for evaluation, and augmentation for training."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from runner_detect.boxes import box_sizes
from runner_detect.targets import AnnotatedImage

Resize = Literal["letterbox", "stretch"]
_GREY = 114
#: Training drops a box if cropping leaves less than this fraction of its area, or this many pixels
#: of a side.
_MIN_VISIBLE_AREA, _MIN_VISIBLE_SIDE = 0.2, 2


@dataclass(frozen=True)
class Transforms:
    """Resizes and augments images and their boxes into the model's square input (the canvas).

    The fields are flags of `DetectTask`.
    """

    resize: Resize
    hsv: tuple[float, float, float]
    flip: bool
    translate: float
    scale: float

    def for_evaluation(
        self, item: AnnotatedImage, size: int
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Resize an image to fit `size`×`size`, centred. Return (pixels, objects, placement).

        The placement says where the image is in the result, for `to_original_pixels`: (left, top,
        width, height, original width, original height).
        """
        canvas, (width, height) = _blank_canvas(size), self._resized_size(item.image, size)
        corner = (size - width) // 2, (size - height) // 2
        objects = _paste(canvas, item, corner, (width, height))
        return canvas, objects, torch.tensor([*corner, width, height, *item.image.size])

    def for_training(
        self, items: Sequence[AnnotatedImage], size: int, keep_colours: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Augment one image, or a mosaic of four: scale, translate, HSV jitter and flip.

        It draws the same random numbers for any `size` and `keep_colours`.
        """
        zoom = random.uniform(1 - self.scale, 1 + self.scale)
        # Each origin is the point of an image, in fractions of its size, that lands on (x, y).
        origins: list[tuple[float, float]]
        if len(items) == 1:
            max_shift, origins = self.translate, [(0.5, 0.5)]
        else:
            max_shift, origins = self.translate + 0.25, [(1, 1), (0, 1), (1, 0), (0, 0)]
        x, y = (round(size * (0.5 + random.uniform(-max_shift, max_shift))) for _ in range(2))
        canvas, pasted = _blank_canvas(size), []
        for item, (origin_x, origin_y) in zip(items, origins, strict=True):
            width, height = self._resized_size(item.image, size * zoom)
            corner = x - int(origin_x * width), y - int(origin_y * height)
            pasted.append(_paste(canvas, item, corner, (width, height)))
        if any(self.hsv):
            changes = [random.uniform(-limit, limit) for limit in self.hsv]
            canvas = canvas if keep_colours else _change_hsv(canvas, *changes)
        is_flipped = self.flip and random.random() < 0.5
        if is_flipped:
            canvas = canvas.flip(2)
        if pasted[0] is None:
            return canvas, None
        objects = _clip_objects(torch.cat([each for each in pasted if each is not None]), size)
        if is_flipped:
            objects[:, [0, 2]] = size - objects[:, [2, 0]]
        return canvas, objects

    def _resized_size(self, image: Image.Image, long_side: float) -> tuple[int, int]:
        sides = image.size if self.resize == "letterbox" else (1, 1)
        width, height = (max(round(long_side * side / max(sides)), 1) for side in sides)
        return width, height


def _change_hsv(canvas: Tensor, hue: float, saturation: float, value: float) -> Tensor:
    levels = np.arange(256)
    table = [(levels + round(hue * 256)) % 256, levels * (1 + saturation), levels * (1 + value)]
    image = Image.fromarray(canvas.permute(1, 2, 0).numpy()).convert("HSV")
    image = image.point(np.concatenate(table).clip(0, 255).astype(int).tolist())
    return _to_tensor(image.convert("RGB"))


def to_original_pixels(rows: Tensor, placement: Tensor) -> Tensor:
    """Map boxes from the model's input pixels back to the original image, and clip them to it.

    Each row starts with a box. `placement` comes from `Transforms.for_evaluation`.
    """
    corner, resized, original = (pair.repeat(2) for pair in placement.view(3, 2))
    boxes = ((rows[:, :4] - corner) * original / resized).clamp(min=0).minimum(original)
    return torch.cat([boxes, rows[:, 4:]], 1)


def detections_in_image(rows: Tensor, placement: Tensor) -> Tensor:
    """Map N×6 detections to the original image, without padding rows and boxes in the margins."""
    rows = to_original_pixels(rows[rows[:, 4] > 0], placement)
    return rows[(rows[:, 2:4] > rows[:, :2]).all(1)]


def _blank_canvas(size: int) -> Tensor:
    return torch.full((3, size, size), _GREY, dtype=torch.uint8)


def _to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _paste(
    canvas: Tensor, item: AnnotatedImage, corner: tuple[int, int], size: tuple[int, int]
) -> Tensor | None:
    """Resize an image to `size`, paste it on `canvas` at `corner`, and return its moved objects."""
    (left, top), (width, height), side = corner, size, canvas.shape[1]
    # Darknet's weights were trained without antialiasing, so blur only what would alias badly.
    factor_x = math.ceil(item.image.width / width / 3)
    factor_y = math.ceil(item.image.height / height / 3)
    source = _to_tensor(item.image.reduce((factor_x, factor_y)))
    pixels = F.interpolate(source[None], (height, width), mode="bilinear")[0]
    visible = pixels[:, max(-top, 0) : max(side - top, 0), max(-left, 0) : max(side - left, 0)]
    canvas[:, max(top, 0) :, max(left, 0) :][:, : visible.shape[1], : visible.shape[2]] = visible
    if item.objects is None:
        return None
    scales = torch.tensor(size) / torch.tensor(item.image.size)
    boxes = item.objects[:, :4] * scales.repeat(2) + torch.tensor(corner).repeat(2)
    return torch.cat([boxes, item.objects[:, 4:]], 1)


def _clip_objects(objects: Tensor, size: int) -> Tensor:
    """Clip boxes to a `size`×`size` image, and drop the boxes that have too little left."""
    clipped = torch.cat([objects[:, :4].clamp(0, size), objects[:, 4:]], 1)
    before, after = box_sizes(objects), box_sizes(clipped)
    is_large = (after >= before.clamp(max=_MIN_VISIBLE_SIDE)).all(1)
    return clipped[is_large & (after.prod(1) > _MIN_VISIBLE_AREA * before.prod(1))]
