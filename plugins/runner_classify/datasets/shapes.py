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
    """A bright shape on dark noise, made from no files. Validation has pictures of its own.

    Args:
        length: How many pictures. By default 600 for training, and otherwise 120.
        kinds: How many classes.
    """

    task_defaults: ClassVar[Mapping[str, Any]] = CIFAR_DEFAULTS

    def __init__(
        self,
        length: Annotated[int, between(1, 10**7)] | None = None,
        kinds: Annotated[int, between(2, len(_KINDS))] = len(_KINDS),
        slot: str = TRAINING,
    ) -> None:
        self._kinds, self._trains = kinds, slot == TRAINING
        super().__init__(
            _KINDS[:kinds], np.arange(length or (600 if self._trains else 120)) % kinds
        )

    def picture(self, index: int) -> Image.Image:
        index = range(len(self))[index]
        generator = np.random.default_rng([self._trains, index])
        picture = Image.fromarray(generator.integers(100, size=(_SIDE, _SIDE, 3), dtype=np.uint8))
        pen, colour = ImageDraw.Draw(picture), tuple(generator.integers(140, 256, 3).tolist())
        reach, (x, y) = int(generator.integers(14, 22)), generator.integers(24, 40, 2).tolist()
        left, top, right, bottom = box = (x - reach, y - reach, x + reach, y + reach)
        match _KINDS[index % self._kinds]:
            case "disc":
                pen.ellipse(box, colour)
            case "cross":
                pen.line((left, y, right, y), colour, 6)
                pen.line((x, top, x, bottom), colour, 6)
            case "triangle":
                pen.polygon((x, top, left, bottom, right, bottom), colour)
            case "ring":
                pen.ellipse(box, outline=colour, width=5)
            case "square":
                pen.rectangle(box, colour)
            case "stripes":
                for row in range(top, bottom, 10):
                    pen.line((left, row, right, row), colour, 4)
        return picture
