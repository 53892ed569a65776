"""Shapes: a synthetic classification dataset."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from PIL import Image, ImageDraw

from runner import between
from runner_classify.datasets.base import TRAINING, ClassificationDataset
from runner_classify.datasets.cifar import CIFAR_DEFAULTS

_KINDS = ("disc", "cross", "triangle", "ring", "square", "stripes")
_SIDE = 64


class Shapes(ClassificationDataset):
    """Synthetic images of one bright shape on dark noise. Validation gets different images.

    Args:
        length: The number of images. By default 600 for training, and 120 otherwise.
        kinds: The number of classes.
    """

    task_defaults: ClassVar[Mapping[str, Any]] = CIFAR_DEFAULTS

    def __init__(
        self,
        length: Annotated[int, between(1, 10**7)] | None = None,
        kinds: Annotated[int, between(2, len(_KINDS))] = len(_KINDS),
        slot: str = TRAINING,
    ) -> None:
        self._kinds, self._is_training = kinds, slot == TRAINING
        length = length or (600 if self._is_training else 120)
        super().__init__(_KINDS[:kinds], np.arange(length) % kinds)

    def load_image(self, index: int) -> Image.Image:
        index = range(len(self))[index]  # raises IndexError, and resolves negative indices
        generator = np.random.default_rng([self._is_training, index])
        image = Image.fromarray(generator.integers(100, size=(_SIDE, _SIDE, 3), dtype=np.uint8))
        draw, colour = ImageDraw.Draw(image), tuple(generator.integers(140, 256, 3).tolist())
        radius, (x, y) = int(generator.integers(14, 22)), generator.integers(24, 40, 2).tolist()
        left, top, right, bottom = box = (x - radius, y - radius, x + radius, y + radius)
        match _KINDS[index % self._kinds]:
            case "disc":
                draw.ellipse(box, colour)
            case "cross":
                draw.line((left, y, right, y), colour, 6)
                draw.line((x, top, x, bottom), colour, 6)
            case "triangle":
                draw.polygon((x, top, left, bottom, right, bottom), colour)
            case "ring":
                draw.ellipse(box, outline=colour, width=5)
            case "square":
                draw.rectangle(box, colour)
            case "stripes":
                for row in range(top, bottom, 10):
                    draw.line((left, row, right, row), colour, 4)
        return image
