"""Plain synthetic scenes: flat textured layers, rendered before and after a random motion.

Points are complex numbers, x + iy, so that rotation and zoom are one multiplication.
"""

import cmath
import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_TEXTURE_SIDE = 128


@dataclass(frozen=True)
class _Motion:
    """A rotation and zoom about `centre`, followed by a shift."""

    centre: complex
    factor: complex
    shift: complex

    def flow_at(self, points: Tensor) -> Tensor:
        return (points - self.centre) * (self.factor - 1) + self.shift

    def origin_of(self, points: Tensor) -> Tensor:
        return (points - (self.centre + self.shift)) / self.factor + self.centre


def render_scene(
    rng: np.random.Generator, size: tuple[int, int], max_motion: float, max_objects: int
) -> tuple[Tensor, Tensor]:
    """Render one scene: 3×2×H×W frames from 0 to 255, and the 2×H×W flow of what is visible."""
    height, width = size
    points = torch.arange(width)[None, :] + 1j * torch.arange(height)[:, None]
    texture = _random_texture(rng)
    extent = math.sqrt(height * width)

    background = _random_motion(rng, complex(width, height) / 2, extent / 2, max_motion)
    frames = _sample_texture(rng, texture, torch.stack([points, background.origin_of(points)]))
    flow = background.flow_at(points)
    for _ in range(rng.integers(min(1, max_objects), max_objects + 1)):
        centre = complex(rng.uniform(0, width), rng.uniform(0, height))
        radius = extent * rng.uniform(0.08, 0.3)
        motion = _random_motion(rng, centre, radius, max_motion)
        # In both frames the object lies within two radii of its centre, so only that area is drawn.
        margin = 2 * radius * max(abs(motion.factor), 1) + abs(motion.shift) + 2
        rows, columns = (
            slice(max(int(c - margin), 0), int(c + margin) + 1) for c in (centre.imag, centre.real)
        )
        nearby = points[rows, columns]
        positions = torch.stack([nearby, motion.origin_of(nearby)]) - centre
        alpha = _random_mask(rng, positions, radius)
        frames[:, :, rows, columns].lerp_(_sample_texture(rng, texture, positions), alpha)
        flow[rows, columns] = motion.flow_at(nearby).where(alpha[0] > 0.5, flow[rows, columns])

    noise = torch.from_numpy(rng.random(frames.shape, dtype=np.float32)) - 0.5
    frames = (255 * frames + rng.uniform(0, 8) * noise).clamp(0, 255)
    return frames, torch.stack([flow.real, flow.imag])


def _random_motion(
    rng: np.random.Generator, centre: complex, radius: float, max_motion: float
) -> _Motion:
    # As in real video, most motion is small and a little is large.
    shift = cmath.rect(max_motion * rng.random() ** 2, rng.uniform(0, math.tau))
    spread = min(0.1, 0.15 * max_motion / radius)
    return _Motion(centre, cmath.exp(complex(*rng.uniform(-spread, spread, 2))), shift)


def _random_texture(rng: np.random.Generator) -> Tensor:
    """Generate 1×3×S×S noise with detail at every scale, and with sharp edges."""
    texture = torch.zeros(1, 3, 2, 2)
    roughness, strength = rng.uniform(0.55, 0.95), 1.0
    while texture.shape[-1] < _TEXTURE_SIDE:
        texture = F.interpolate(texture, scale_factor=2, mode="bilinear")
        texture += strength * torch.from_numpy(rng.standard_normal(texture.shape, np.float32))
        strength *= roughness
    texture = (texture - texture.mean((2, 3), keepdim=True)) / texture.std()
    return 0.7 * texture + 0.5 * (6 * texture.roll(1, dims=1)).tanh()


def _sample_texture(rng: np.random.Generator, texture: Tensor, positions: Tensor) -> Tensor:
    """Sample a random, recoloured part of the texture at 2×h×w positions, giving 3×2×h×w."""
    scale = cmath.rect(2 / _TEXTURE_SIDE / 2 ** rng.uniform(0.5, 2.5), rng.uniform(0, math.tau))
    grid = torch.view_as_real(positions * scale + complex(*rng.uniform(-1, 1, 2))).flatten(0, 1)
    sampled = F.grid_sample(texture, grid[None], padding_mode="reflection", align_corners=False)
    # The texture varies mostly in brightness, and less in hue.
    mixing = (rng.normal(0, 1, (1, 3)) + rng.normal(0, 0.4, (3, 3))) * rng.uniform(0.03, 0.14)
    base = rng.uniform(0.25, 0.75) + rng.uniform(-0.2, 0.2, (3, 1))
    colours = torch.addmm(
        torch.tensor(base).float(), torch.tensor(mixing).float(), sampled.view(3, -1)
    )
    return colours.view(3, *positions.shape).clamp_(0, 1)


def _random_mask(rng: np.random.Generator, positions: Tensor, radius: float) -> Tensor:
    """Return the alpha mask, from 0 to 1, of a random blob around the origin."""
    rotated = positions * cmath.rect(1, rng.uniform(0, math.tau))
    x, y = rotated.real.contiguous(), rotated.imag * rng.uniform(1, 2.5)
    angle = torch.atan2(y, x)
    edge = torch.full_like(angle, radius)
    for lobes in rng.integers(2, 8, size=2).tolist():
        edge += radius * rng.uniform(0, 0.3) * (lobes * angle + rng.uniform(0, math.tau)).sin()
    return (edge - (x * x + y * y).sqrt() + 0.5).clamp_(0, 1)
