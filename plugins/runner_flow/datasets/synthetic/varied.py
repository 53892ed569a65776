"""Render batches of the "varied" synthetic scenes, on which models learn to handle real video.

Frame 2 shows each layer undeformed, and frame 1 samples the layer at x + flow(x), so any flow field
is exact. Points are complex numbers, x + iy, in pixels from the centre of the frame.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runner_flow.datasets.synthetic.materials import Materials
from runner_flow.datasets.synthetic.motion import camera_flow, object_flows, scene_speed
from runner_flow.datasets.synthetic.rng import BatchedRNG
from runner_flow.datasets.synthetic.sprites import blur, crop_textures, sample_appearance

_NODE_SPACING = 8
_RANDOM_NUMBERS_PER_LAYER = 320
#: The shape of a random value that a whole scene shares.
PER_SCENE = (1, 1, 1)


def render_scenes(
    generators: Sequence[np.random.Generator],
    materials: Materials,
    size: tuple[int, int],
    max_motion: float,
    max_objects: int,
) -> tuple[Tensor, Tensor]:
    """Render B×3×2×H×W frames from 0 to 255 and B×2×H×W flow, on the device of `materials`."""
    rng = scene_rng(generators, materials, max_objects)
    frames, flow = SceneRenderer(rng, materials, size, max_motion, max_objects).render()
    frames.addcmul_(white_noise(generators, frames), 8 * rng.rand(1, *PER_SCENE) ** 4)
    return frames.clamp_(0, 255).round_(), flow


def scene_rng(
    generators: Sequence[np.random.Generator], materials: Materials, max_objects: int
) -> BatchedRNG:
    """Draw enough random numbers for scenes of up to `max_objects` objects."""
    count = _RANDOM_NUMBERS_PER_LAYER * (max_objects + 2)
    return BatchedRNG(generators, count, materials.textures.device)


def white_noise(generators: Sequence[np.random.Generator], like: Tensor) -> Tensor:
    """Sample standard normal noise in the shape of a batch, for each scene from its generator."""
    noise, source = torch.empty_like(like), torch.Generator(like.device)
    for scene_noise, generator in zip(noise, generators, strict=True):
        scene_noise.normal_(generator=source.manual_seed(int(generator.integers(2**62))))
    return noise


class SceneRenderer:
    """Renders the layers of a batch of scenes. Frames are B×3×2H×W, frame 2 below frame 1."""

    #: The share of the objects that are fog, shadows or reflections.
    veil_share = 0.08

    def __init__(
        self,
        rng: BatchedRNG,
        materials: Materials,
        size: tuple[int, int],
        max_motion: float,
        objects: int,
    ) -> None:
        self.rng, self.materials, self.size = rng, materials, size
        self.max_motion, self.objects = max_motion, objects
        device = materials.textures.device
        down, across = (
            torch.linspace(-1, 1, side // _NODE_SPACING + 2, device=device) * (side - 1) / 2
            for side in size
        )
        self.nodes = across + 1j * down[:, None]
        self.side = 64 * math.ceil(max(size) / 56)  # Object sprites are half of this size.
        self.speed = scene_speed(rng, max_motion, *PER_SCENE)
        self.camera = camera_flow(rng, self.nodes, self.speed)
        self.exposure = 0.7 * rng.rand(*PER_SCENE) ** 1.5 * rng.bernoulli(0.45, *PER_SCENE)
        self.textures, self.colours = sample_appearance(rng, objects + 1, len(materials.textures))

    def render(self) -> tuple[Tensor, Tensor]:
        """Return the lit B×3×2×H×W frames, where white is 255, and their flow."""
        frames, flow = self.background()
        if self.objects:
            self.add_objects(frames, flow)
        return _apply_lighting(self.rng, frames.unflatten(2, (2, -1))), flow

    def background(self) -> tuple[Tensor, Tensor]:
        """Render the background, and return the frames and their flow."""
        rng = self.rng
        to_sprite = (0.05 * rng.complex_normal(*PER_SCENE)).exp()
        sprite = self.background_sprite()
        typical = self.camera.mean((2, 3), keepdim=True)
        sprite = blur(sprite, self._streak(typical) * to_sprite, self._blur_variance(1))
        grid = self._grids(self.camera, typical / 2, to_sprite * (2 / self.side))[:, 0]
        frames = self._sample(sprite[:, 0], grid, "reflection")[0]
        return frames, self._upsample(_as_channels(self.camera)[:, 0])

    def background_sprite(self) -> Tensor:
        """Return the background's texture, B×1×3×side×side."""
        textures = self.materials.textures[self.textures[:, :1]]
        zoom = self.rng.log_uniform(0.45, 1.8, *PER_SCENE)
        return crop_textures(self.rng, textures, self.colours[:, :1], self.side, zoom)

    def add_objects(self, frames: Tensor, flow: Tensor) -> None:
        """Composite the objects onto `frames` and `flow`, in place."""
        rng, side, per_layer = self.rng, self.side // 2, (self.objects, 1, 1)
        spots = rng.uniform(-1, 1, self.objects, 1, 1, 2)
        centres = torch.complex(spots[..., 0] * self.size[1], spots[..., 1] * self.size[0]) / 2
        # A veil is fog, a shadow or a reflection: it moves visibly, but is not in the flow.
        is_veil = rng.bernoulli(self.veil_share, *per_layer)
        scale = rng.uniform(0.2, 2.2, *per_layer).where(~is_veil, rng.uniform(1, 3, *per_layer))
        has_scene_speed = rng.bernoulli(0.8, *per_layer)
        speed = self.speed.where(has_scene_speed, scene_speed(rng, self.max_motion, *per_layer))
        flows = object_flows(rng, self.nodes, self.camera, speed, centres, 0.4 * side * scale)
        fields = _as_channels(flows)
        typical = F.grid_sample(fields.flatten(0, 1), spots.flatten(0, 1), align_corners=True)
        typical = torch.complex(*typical.unbind(1)).view_as(centres)

        is_present = rng.rand(*per_layer) < rng.uniform(0.2, 1.3, *PER_SCENE)
        opacity = is_present * rng.uniform(0.1, 0.5, *per_layer).where(is_veil, 1)
        masks = self.materials.masks[rng.randint(len(self.materials.masks), self.objects)]
        alpha = F.interpolate(masks[:, :, 0] * (opacity / 255), (side, side), mode="bilinear")
        textures = self.materials.textures[self.textures[:, 1:]]
        is_lit = ~(is_veil & rng.bernoulli(0.4, *per_layer))
        zoom = scale.sqrt() * rng.log_uniform(0.5, 2, *per_layer)
        sprites = crop_textures(rng, textures, self.colours[:, 1:] * is_lit, side, zoom)
        to_sprite = rng.unit_complex(*per_layer) / scale
        variance = self._blur_variance(self.objects) / scale**2 + 0.15 * (scale**-2 - 1).relu()
        variance = variance.where(~is_veil, rng.log_uniform(2, 80, *per_layer))
        sprites = torch.cat([sprites, alpha[:, :, None]], 2)
        sprites = blur(sprites, self._streak(typical) * to_sprite, variance)
        grids = self._grids(flows, centres + typical, to_sprite * (2 / side))

        for layer in range(self.objects):
            sampled, grid = self._sample(sprites[:, layer], grids[:, layer], "zeros")
            self.composite(frames, *sampled.split([3, 1], 1))
            # The flow has the sharp outline, also where the image is blurred.
            first = grid[:, : self.size[0]]
            solid = F.grid_sample(alpha[:, layer, None], first, align_corners=False) > 0.5
            torch.where(solid, self._upsample(fields[:, layer]), flow, out=flow)

    def composite(self, frames: Tensor, colours: Tensor, alpha: Tensor) -> None:
        """Draw one object onto `frames`, in place."""
        frames.lerp_(colours, alpha)

    def _streak(self, motion: Tensor) -> Tensor:
        """Return the motion blur vector (x + iy): `motion` times the exposure, capped in length."""
        streak = motion * self.exposure
        return streak / (streak.abs() / (self.side / 16)).clamp_min(1)

    def _blur_variance(self, layers: int) -> Tensor:
        """Sample each layer's Gaussian blur variance, B×L×1×1.

        Most values are slightly negative, which sharpens and so undoes the blur of resampling.
        """
        rng, per_layer = self.rng, (layers, 1, 1)
        defocus = rng.log_uniform(0.3, 9, *per_layer)
        return defocus.where(rng.bernoulli(0.2, *per_layer), -0.15 * rng.rand(*per_layer))

    def _grids(self, flows: Tensor, centres: Tensor, to_sprite: Tensor) -> Tensor:
        """Return coarse `grid_sample` grids that place each layer's sprite in both frames.

        The shape is B×L×2×2×h×w: scene, layer, (x, y), frame, and the grid's rows and columns.
        """
        at_rest = (self.nodes - centres) * to_sprite
        return torch.stack([_as_channels(at_rest + flows * to_sprite), _as_channels(at_rest)], 3)

    def _sample(self, sprite: Tensor, coarse: Tensor, padding_mode: str) -> tuple[Tensor, Tensor]:
        grid = self._upsample(coarse.flatten(1, 2)).view(len(sprite), 2, -1, self.size[1])
        grid = grid.permute(0, 2, 3, 1)
        return F.grid_sample(sprite, grid, padding_mode=padding_mode, align_corners=False), grid

    def _upsample(self, coarse: Tensor) -> Tensor:
        return F.interpolate(coarse.contiguous(), self.size, mode="bilinear", align_corners=True)


def _as_channels(points: Tensor) -> Tensor:
    return torch.stack([points.real, points.imag], 2)


def _apply_lighting(rng: BatchedRNG, frames: Tensor) -> Tensor:
    """Scale frames from 0..1 to 0..255, with uneven lighting that may change between them."""
    change = 0.15 * rng.rand(*PER_SCENE) ** 3 * (rng.normal(2, 5, 5) + rng.normal(2, 1, 1))
    light = (0.4 * rng.rand(*PER_SCENE) * rng.normal(1, 5, 5) + change).exp()
    light = light * 1.15 * 2 ** (-2.5 * rng.rand(*PER_SCENE) ** 2.5)
    light = F.interpolate(255 * light, frames.shape[-2:], mode="bilinear", align_corners=True)
    greyness = (rng.uniform(-0.8, 1.15, 1, *PER_SCENE)).clamp(0, 1)
    frames = frames.lerp(frames.mean(1, keepdim=True), greyness).clamp_(min=0)
    return frames.pow_(rng.log_uniform(0.7, 1.6, 1, *PER_SCENE)).mul_(light[:, None])
