"""Image transforms: the training augmentation, the centre crop and test-time augmentation."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

Crop = Literal["resized", "padded", "centre"]
Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest"]
_MAX_CROP_ASPECT = 4 / 3
_CROP_ATTEMPTS = 10
#: A more elongated image is cropped first, since resizing a thin strip can take gigabytes.
_MAX_IMAGE_ASPECT = 16
#: The principal components of ImageNet's colours, in columns, and their eigenvalues.
_EIGENVECTORS = torch.tensor(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
)
_EIGENVALUES = torch.tensor([0.2175, 0.0188, 0.0045])


class View(NamedTuple):
    """The geometry of an augmentation, which can be applied at any size.

    Args:
        box: The crop in the image's pixels, or None for the centre crop.
        shift: How far that crop moves down and right, as fractions of its side.
        flip: Whether it is flipped horizontally.
    """

    box: tuple[float, float, float, float] | None = None
    shift: tuple[float, float] = (0, 0)
    flip: bool = False


@dataclass(frozen=True)
class Transforms:
    """Turns an image of any size into a 3×size×size tensor with values from 0 to 255.

    The fields are the flags of `ClassifyTask`. Random numbers come from torch's global generator.
    """

    size: int
    crop_pct: float
    interpolation: Interpolation
    crop: Crop
    min_area: float
    flip: bool
    lighting: float

    def for_evaluation(self, image: Image.Image) -> Tensor:
        """Resize the shorter side to `size / crop_pct`, then crop the centre `size`×`size` pixels.

        This is the preprocessing that published accuracies are measured with.
        """
        short_side = math.floor(self.size / self.crop_pct)
        max_side = _MAX_IMAGE_ASPECT * min(image.size)
        if max(image.size) > max_side:
            image = _centre_crop(image, min(image.width, max_side), min(image.height, max_side))
        width, height = (short_side * side // min(image.size) for side in image.size)
        resized = image.resize((width, height), self._resampling)
        return _to_tensor(_centre_crop(resized, self.size, self.size))

    def random_view(self, image: Image.Image) -> View:
        """Sample the crop and the flip for a training image."""
        box, shift = None, (0.0, 0.0)
        if self.crop == "resized":
            box = _random_crop_box(*image.size, self.min_area)
        elif self.crop == "padded":
            margin = self.size // 8
            top, left = torch.randint(2 * margin + 1, (2,)).tolist()
            shift = (top - margin) / self.size, (left - margin) / self.size
        return View(box, shift, self.flip and bool(torch.rand(()) < 0.5))

    def apply(self, image: Image.Image, view: View) -> Tensor:
        """Crop, shift and flip an image as `view` says."""
        if view.box:
            pixels = _to_tensor(image.resize((self.size, self.size), self._resampling, view.box))
        else:
            pixels = self.for_evaluation(image)
        if any(view.shift):
            down, right = (round(fraction * self.size) for fraction in view.shift)
            margin = max(abs(down), abs(right))
            padded = _reflect_pad(pixels, margin)[:, margin + down :, margin + right :]
            pixels = padded[:, : self.size, : self.size]
        return pixels.flip(-1) if view.flip else pixels

    def add_lighting(self, pixels: Tensor) -> Tensor:
        """Add PCA colour noise (Krizhevsky, Sutskever and Hinton, NeurIPS 2012)."""
        if not self.lighting:
            return pixels
        tint = 255 * _EIGENVECTORS @ (_EIGENVALUES * self.lighting * torch.randn(3))
        return (pixels + tint.view(3, 1, 1)).clamp(0, 255)

    @property
    def _resampling(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]


def tta_variants(images: Tensor, tta: Literal["flip", "shifts"]) -> list[Tensor]:
    """Return the test-time augmentation variants of a B×3×H×W batch.

    "flip" gives 2: the batch and its mirror image. "shifts" gives 10: the batch, a copy shifted
    towards each corner, and the mirror images of these five.
    """
    variants = [images]
    if tta == "shifts":
        height, width = images.shape[-2:]
        margin = min(height, width) // 16
        padded, starts = _reflect_pad(images, margin), (0, 2 * margin)
        variants += [padded[..., y : y + height, x : x + width] for y in starts for x in starts]
    return variants + [variant.flip(-1) for variant in variants]


def _random_crop_box(width: int, height: int, min_area: float) -> tuple[float, float, float, float]:
    """Sample the box of an Inception-style random resized crop (Szegedy et al., CVPR 2015)."""
    crop_width = crop_height = float(min(width, height))
    for area, aspect in torch.rand(_CROP_ATTEMPTS, 2).tolist():
        area = (min_area + (1 - min_area) * area) * width * height
        aspect = _MAX_CROP_ASPECT ** (2 * aspect - 1)
        if area * aspect <= width**2 and area / aspect <= height**2:
            crop_width, crop_height = math.sqrt(area * aspect), math.sqrt(area / aspect)
            break
    x, y = torch.rand(2).tolist()
    left, top = x * (width - crop_width), y * (height - crop_height)
    return left, top, min(left + crop_width, width), min(top + crop_height, height)


def _centre_crop(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def _reflect_pad(images: Tensor, margin: int) -> Tensor:
    return F.pad(images, [margin] * 4, mode="reflect")


def _to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).float().contiguous()
