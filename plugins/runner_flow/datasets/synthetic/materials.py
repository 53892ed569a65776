"""The textures and object masks from which `SyntheticFlow` builds its "varied" scenes."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from runner import UserError, list_images, read_image

TEXTURE_SIDE = 576
MAX_PHOTOS = 1000
_MASK_SIDE, _NUM_MASKS, _NUM_PATTERNS = 256, 400, 24
#: Photos are repeated until there are this many for each generated pattern.
_PHOTOS_PER_PATTERN = 3


@dataclass(frozen=True)
class Materials:
    """A bank of N×3×S×S textures and M×1×s×s shape masks, both from 0 to 255."""

    textures: Tensor
    masks: Tensor

    @classmethod
    def build(cls, photos: list[Path]) -> "Materials":
        """Create the fixed set of generated textures and masks. The photos become textures too."""
        rng = np.random.default_rng(0)
        kinds = (_dead_leaves, _noise, _dead_leaves, _stripes)
        textures = [kinds[n % len(kinds)](rng) for n in range(_NUM_PATTERNS)]
        square = (TEXTURE_SIDE, TEXTURE_SIDE)
        crops = [np.asarray(ImageOps.fit(read_image(path), square)) for path in photos]
        textures += crops * math.ceil(_PHOTOS_PER_PATTERN * _NUM_PATTERNS / max(len(crops), 1))
        masks = np.stack([_random_mask(rng) for _ in range(_NUM_MASKS)])
        bank = torch.from_numpy(np.stack(textures)).permute(0, 3, 1, 2).contiguous()
        return cls(bank, torch.from_numpy(masks)[:, None])

    def to(self, device: torch.device) -> "Materials":
        return Materials(self.textures.to(device), self.masks.to(device))


def list_photos(folder: Path) -> list[Path]:
    """List the images in the `textures` folder."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder", parameter="textures")
    names = list_images(folder)
    if not 0 < len(names) <= MAX_PHOTOS:
        raise UserError(
            f"{folder} holds {len(names):,} images; it takes 1 to {MAX_PHOTOS:,}", "textures"
        )
    return [folder / name for name in names]


def _noise(rng: np.random.Generator) -> np.ndarray:
    """Generate multi-scale noise that looks like clouds or, with sharp edges, like stone."""
    field, roughness, strength = torch.zeros(1, 3, 3, 3), rng.uniform(0.55, 1), 1.0
    for side in (9, 18, 36, 72, 144, 288, TEXTURE_SIDE):
        field = F.interpolate(field, (side, side), mode="bilinear")
        field += strength * torch.from_numpy(rng.standard_normal(field.shape, np.float32))
        strength *= roughness
    field = field[0].numpy() / field.std().item()
    grey = field[0] + rng.uniform(0, 1) * np.tanh(6 * field[1])
    return (128 + 35 * (grey + 0.3 * field)).clip(0, 255).astype(np.uint8).transpose(1, 2, 0)


def _dead_leaves(rng: np.random.Generator) -> np.ndarray:
    """Generate a dead-leaves texture: piled shapes of all sizes, with the statistics of photos."""
    image = Image.fromarray(_noise(rng))
    draw, smallest = ImageDraw.Draw(image, "RGBA"), rng.uniform(2, 10)
    for _ in range(int(8000 / smallest)):
        centre, radius = rng.uniform(0, TEXTURE_SIDE, 2), smallest / rng.uniform(0.002, 1) ** 0.5
        colour = (*(rng.uniform(20, 235) + rng.uniform(-40, 40, 3)).clip(0, 255).astype(int), 220)
        corners = centre + radius * rng.normal(size=(rng.integers(2, 5), 2))
        if len(corners) == 2:
            draw.line(corners.ravel().tolist(), colour, int(rng.integers(1, 4)))
        else:
            draw.polygon(corners.ravel().tolist(), colour)
    return np.asarray(image)


def _stripes(rng: np.random.Generator) -> np.ndarray:
    """Generate a texture of stripes or a grid, whose repetition makes matching ambiguous."""
    positions = np.arange(TEXTURE_SIDE)
    across, down = (positions % rng.integers(8, 64) < rng.integers(2, 7) for _ in range(2))
    lines = across[None, :] | (down[:, None] & (rng.random() < 0.6))
    faded = 128 + rng.uniform(0.1, 0.6) * (_noise(rng) - 128.0)
    return (faded + rng.uniform(-100, 100) * lines[..., None]).clip(0, 255).astype(np.uint8)


def _random_mask(rng: np.random.Generator) -> np.ndarray:
    """Generate a random object silhouette as a uint8 mask: a blob, thin limbs or both.

    Some masks have holes. A tenth of each side stays empty, to leave room for blur.
    """
    side = 2 * _MASK_SIDE  # Drawing at twice the size gives antialiased edges.
    image = Image.new("L", (side, side))
    draw, kind = ImageDraw.Draw(image), rng.random()

    def pixels(points: np.ndarray) -> list[float]:
        pairs = np.stack([points.real, points.imag], -1).clip(-1, 1)
        return list((side * (0.5 + 0.4 * pairs)).ravel())

    if kind < 0.85:
        draw.polygon(pixels(_body(rng) * (1 if kind < 0.55 else rng.uniform(0.3, 0.7))), 255)
    limbs = rng.integers(2, 9) if kind >= 0.55 else 0
    for _ in range(limbs):
        turns = rng.uniform(0, math.tau) + rng.normal(0, 0.6, 3).cumsum()
        steps = np.append(
            complex(*rng.normal(0, 0.2, 2)), rng.uniform(0.2, 0.5) * np.exp(1j * turns)
        )
        draw.line(pixels(steps.cumsum()), 255, int(side * 2 ** rng.uniform(-6, -3)), "curve")
    holes = rng.integers(1, 4) if rng.random() < 0.25 else 0
    for _ in range(holes):
        hole = _body(rng) * rng.uniform(0.1, 0.4) + complex(*rng.normal(0, 0.3, 2))
        draw.polygon(pixels(hole), 0)
    return np.asarray(image.reduce(2))


def _body(rng: np.random.Generator) -> np.ndarray:
    """Return the vertices of a random polygon or smooth blob in the unit circle, as x + iy."""
    if rng.random() < 0.5:
        count = rng.integers(3, 12)
        angles = (np.arange(count) + rng.uniform(0, 0.8, count)) * math.tau / count
        radii = rng.uniform(rng.uniform(0.4, 1), 1, count)
    else:
        angles, lobes = np.linspace(0, math.tau, 120), np.arange(2, 12)[:, None]
        waves = rng.normal(size=lobes.shape) * np.sin(lobes * angles + 7 * rng.random(lobes.shape))
        radii = np.exp(0.4 * (waves / lobes ** rng.uniform(1, 2)).sum(0))
    corners: np.ndarray = radii / radii.max() * np.exp(1j * angles)
    return corners
