"""Scenes on a square canvas: whole for scoring, and shifted, scaled and tiled for training."""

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
#: In training, a box that the canvas cuts to less than this share, or these pixels, is dropped.
_LEAST_SHARE, _LEAST_SIDE = 0.2, 2


@dataclass(frozen=True)
class Transforms:
    """See the task's flags of the same names."""

    resize: Resize
    hsv: tuple[float, float, float]
    flip: bool
    translate: float
    scale: float

    def for_evaluation(
        self, scene: AnnotatedImage, size: int
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """The canvas, the objects on it, and the placement that `to_original_pixels` undoes."""
        canvas, (width, height) = _blank(size), self._fitted(scene.picture, size)
        corner = (size - width) // 2, (size - height) // 2
        objects = _paste(canvas, scene, corner, (width, height))
        return canvas, objects, torch.tensor([*corner, width, height, *scene.picture.size])

    def for_training(
        self, scenes: Sequence[AnnotatedImage], size: int
    ) -> tuple[Tensor, Tensor | None]:
        """One scene near the middle, or a mosaic of four that meet in a point."""
        canvas, found = _blank(size), []
        zoom = random.uniform(1 - self.scale, 1 + self.scale)
        reach = self.translate + 0.25 * (len(scenes) > 1)
        x, y = (round(size * (0.5 + random.uniform(-reach, reach))) for _ in range(2))
        anchorings = [(0.5, 0.5)] if len(scenes) == 1 else [(1, 1), (0, 1), (1, 0), (0, 0)]
        for scene, (across, down) in zip(scenes, anchorings, strict=True):
            width, height = self._fitted(scene.picture, size * zoom)
            corner = x - int(across * width), y - int(down * height)
            found.append(_paste(canvas, scene, corner, (width, height)))
        canvas = self._recoloured(canvas)
        if found[0] is None:
            return canvas, None
        objects = _visible(torch.cat([each for each in found if each is not None]), size)
        if self.flip and random.random() < 0.5:
            canvas, objects[:, [0, 2]] = canvas.flip(2), size - objects[:, [2, 0]]
        return canvas, objects

    def _fitted(self, picture: Image.Image, side: float) -> tuple[int, int]:
        sides = picture.size if self.resize == "letterbox" else (1, 1)
        width, height = (max(round(side * each / max(sides)), 1) for each in sides)
        return width, height

    def _recoloured(self, canvas: Tensor) -> Tensor:
        if not any(self.hsv):
            return canvas
        turn, saturation, value = (random.uniform(-most, most) for most in self.hsv)
        levels = np.arange(256)
        table = [
            (levels + round(turn * 256)) % 256,
            levels * (1 + saturation),
            levels * (1 + value),
        ]
        picture = Image.fromarray(canvas.permute(1, 2, 0).numpy()).convert("HSV")
        picture = picture.point(np.concatenate(table).clip(0, 255).astype(int).tolist())
        return _as_tensor(picture.convert("RGB"))


def to_original_pixels(rows: Tensor, placement: Tensor) -> Tensor:
    """Rows that start with a box on the canvas, with it in the picture's own pixels and bounds."""
    corner, placed, own = (pair.repeat(2) for pair in placement.view(3, 2))
    boxes = ((rows[:, :4] - corner) * own / placed).clamp(min=0).minimum(own)
    return torch.cat([boxes, rows[:, 4:]], 1)


def _blank(size: int) -> Tensor:
    return torch.full((3, size, size), _GREY, dtype=torch.uint8)


def _as_tensor(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)


def _paste(
    canvas: Tensor, scene: AnnotatedImage, corner: tuple[int, int], size: tuple[int, int]
) -> Tensor | None:
    """Returns the scene's objects in the canvas's pixels."""
    (left, top), (width, height), side = corner, size, canvas.shape[1]
    # Darknet's weights know plain bilinear samples, so blur only what would alias badly.
    across, down = (
        math.ceil(own / new / 3) for own, new in zip(scene.picture.size, size, strict=True)
    )
    source = _as_tensor(scene.picture.reduce((across, down)))
    pixels = F.interpolate(source[None], (height, width), mode="bilinear")[0]
    shown = pixels[:, max(-top, 0) : max(side - top, 0), max(-left, 0) : max(side - left, 0)]
    canvas[:, max(top, 0) :, max(left, 0) :][:, : shown.shape[1], : shown.shape[2]] = shown
    if scene.objects is None:
        return None
    factors = torch.tensor(size) / torch.tensor(scene.picture.size)
    boxes = scene.objects[:, :4] * factors.repeat(2) + torch.tensor(corner).repeat(2)
    return torch.cat([boxes, scene.objects[:, 4:]], 1)


def _visible(objects: Tensor, size: int) -> Tensor:
    cut = torch.cat([objects[:, :4].clamp(0, size), objects[:, 4:]], 1)
    before, after = box_sizes(objects), box_sizes(cut)
    is_large = (after >= before.clamp(max=_LEAST_SIDE)).all(1)
    return cut[is_large & (after.prod(1) > _LEAST_SHARE * before.prod(1))]
