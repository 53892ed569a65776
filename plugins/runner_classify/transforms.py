"""From a picture of any size to the square that a model sees. Chance is drawn from torch."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

Crop = Literal["resized", "padded", "centre"]
Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest"]
_WIDEST_CROP = 4 / 3
_TRIES = 10
#: Beyond this a picture is cut before it is resized, or a thin strip would take gigabytes.
_LONGEST_ASPECT = 16
#: The principal components of ImageNet's colours, in columns, and their eigenvalues.
_COLOUR_AXES = torch.tensor(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
)
_COLOUR_SPREADS = torch.tensor([0.2175, 0.0188, 0.0045])


@dataclass(frozen=True)
class Transforms:
    """Its fields are the task's flags. Each view is 3×size×size, from 0 to 255."""

    size: int
    centre_share: float
    interpolation: Interpolation
    crop: Crop
    least_area: float
    flip: bool
    lighting: float

    def for_evaluation(self, picture: Image.Image) -> Tensor:
        """Resized whole and then cut, to the very pixels that published scores are of."""
        side = math.floor(self.size / self.centre_share)
        longest = _LONGEST_ASPECT * min(picture.size)
        if max(picture.size) > longest:
            picture = _middle(picture, min(picture.width, longest), min(picture.height, longest))
        width, height = (side * length // min(picture.size) for length in picture.size)
        resized = picture.resize((width, height), self._filter)
        return _as_tensor(_middle(resized, self.size, self.size))

    def for_training(self, picture: Image.Image) -> Tensor:
        if self.crop == "resized":
            box = _random_box(*picture.size, self.least_area)
            view = _as_tensor(picture.resize((self.size, self.size), self._filter, box))
        else:
            view = self.for_evaluation(picture)
        if self.crop == "padded":
            margin = self.size // 8
            top, left = torch.randint(2 * margin + 1, (2,)).tolist()
            view = _padded(view, margin)[:, top : top + self.size, left : left + self.size]
        if self.flip and torch.rand(()) < 0.5:
            view = view.flip(-1)
        if self.lighting:  # Krizhevsky, Sutskever and Hinton, NeurIPS 2012
            tint = 255 * _COLOUR_AXES @ (_COLOUR_SPREADS * self.lighting * torch.randn(3))
            view = (view + tint.view(3, 1, 1)).clamp(0, 255)
        return view

    @property
    def _filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]


def tta_variants(pictures: Tensor, tta: Literal["flip", "shifts"]) -> list[Tensor]:
    """For test-time augmentation: a batch as it is and mirrored, or also shifted to each corner."""
    views = [pictures]
    if tta == "shifts":
        height, width = pictures.shape[-2:]
        margin = min(height, width) // 16
        padded, starts = _padded(pictures, margin), (0, 2 * margin)
        views += [padded[..., y : y + height, x : x + width] for y in starts for x in starts]
    return [*views, *(view.flip(-1) for view in views)]


def _random_box(width: int, height: int, least_area: float) -> tuple[float, float, float, float]:
    """Of any area from a share of the picture up, and nearly square (Szegedy et al., CVPR 2015)."""
    wide = high = float(min(width, height))
    for area, aspect in torch.rand(_TRIES, 2).tolist():
        area = (least_area + (1 - least_area) * area) * width * height
        aspect = _WIDEST_CROP ** (2 * aspect - 1)
        if area * aspect <= width**2 and area / aspect <= height**2:
            wide, high = math.sqrt(area * aspect), math.sqrt(area / aspect)
            break
    x, y = torch.rand(2).tolist()
    left, top = x * (width - wide), y * (height - high)
    return left, top, min(left + wide, width), min(top + high, height)


def _middle(picture: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((picture.width - width) / 2), round((picture.height - height) / 2)
    return picture.crop((left, top, left + width, top + height))


def _padded(pictures: Tensor, margin: int) -> Tensor:
    return F.pad(pictures, [margin] * 4, mode="reflect")


def _as_tensor(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1).float().contiguous()
