"""ScatteredShapes: a synthetic detection dataset."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from PIL import Image, ImageDraw
from torch.utils.data import Dataset

from runner import between
from runner_detect.datasets.base import TRAINING
from runner_detect.targets import CLASS

_KINDS = ("oval", "box", "triangle", "cross")
_MAX_OBJECTS = 4


class ScatteredShapes(Dataset[tuple[Image.Image, np.ndarray]]):
    """Synthetic images of up to four bright shapes on dark noise. Validation gets other images.

    Args:
        length: The number of images. By default 1,000 for training, and 200 otherwise.
        kinds: The number of classes.
        size: The image width. The height is random, from 0.75 to 1 times the width.
    """

    task_defaults: ClassVar[Mapping[str, Any]] = {"image_size": 128}

    def __init__(
        self,
        length: Annotated[int, between(1, 10**7)] | None = None,
        kinds: Annotated[int, between(1, len(_KINDS))] = len(_KINDS),
        size: Annotated[int, between(32, 4096)] = 128,
        slot: str = TRAINING,
    ) -> None:
        self.classes, self._size = list(_KINDS[:kinds]), size
        self._is_training = slot == TRAINING
        self._length = length or (1000 if self._is_training else 200)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Image.Image, np.ndarray]:
        generator, size, objects = self._layout(index)
        noise = Image.fromarray(generator.integers(110, size=(12, 12, 3), dtype=np.uint8))
        image = noise.resize(size, Image.Resampling.BICUBIC)
        draw = ImageDraw.Draw(image)
        for left, top, right, bottom, kind in objects.tolist():
            colour = tuple(generator.integers(130, 256, 3).tolist())
            right, bottom = right - 1, bottom - 1  # Pillow draws the last pixel too
            x, y = (left + right) / 2, (top + bottom) / 2
            match _KINDS[kind]:
                case "oval":
                    draw.ellipse((left, top, right, bottom), colour)
                case "box":
                    draw.rectangle((left, top, right, bottom), colour)
                case "triangle":
                    draw.polygon((x, top, left, bottom, right, bottom), colour)
                case "cross":
                    draw.line((left, y, right, y), colour, (bottom - top) // 4 + 1)
                    draw.line((x, top, x, bottom), colour, (right - left) // 4 + 1)
        return image, objects

    def labels(self, index: int) -> np.ndarray:
        """Return the classes of an image's objects, without rendering the image."""
        return self._layout(index)[2][:, CLASS]

    def _layout(self, index: int) -> tuple[np.random.Generator, tuple[int, int], np.ndarray]:
        """Place an image's shapes so that none touch. Return its RNG, size and N×5 objects."""
        generator = np.random.default_rng([self._is_training, range(self._length)[index]])
        size = self._size, round(self._size * generator.uniform(0.75, 1))
        objects = np.zeros((0, 5), int)
        for _ in range(_MAX_OBJECTS):
            sides = generator.uniform(0.14, 0.42) * generator.uniform(0.75, 1.25, 2) * self._size
            start = generator.integers(size - sides.astype(int))
            end = start + sides.astype(int)
            touches = ((start <= objects[:, 2:4]) & (objects[:, :2] <= end)).all(1)
            if not touches.any():
                label = generator.integers(len(self.classes))
                objects = np.vstack([objects, [*start, *end, label]])
        return generator, size, objects
