"""Render the "footage" scenes: mostly still and often flat, as a real camera sees the world."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runner_flow.datasets.synthetic.compression import compress
from runner_flow.datasets.synthetic.materials import Materials
from runner_flow.datasets.synthetic.rng import BatchedRNG
from runner_flow.datasets.synthetic.varied import (
    PER_SCENE,
    SceneRenderer,
    render_scenes,
    scene_rng,
    white_noise,
)
from runner_flow.ops import warp

#: A model that sees only still scenes forgets fast and complex motion.
_VARIED_SHARE = 0.5
#: The mean of a texture, as a fraction of white.
_TEXTURE_MEAN = 0.45
#: Shadows are computed at a resolution that is this many times lower.
_SHADOW_STRIDE = 8


def render_footage(
    generators: Sequence[np.random.Generator],
    materials: Materials,
    size: tuple[int, int],
    max_motion: float,
    max_objects: int,
) -> tuple[Tensor, Tensor]:
    """Render a mixture of varied and camera-like scenes. See `render_scenes` for the shapes."""
    is_varied = [generator.random() < _VARIED_SHARE for generator in generators]
    scenes: dict[int, tuple[Tensor, Tensor]] = {}
    for kind, render in ((True, render_scenes), (False, render_camera_scenes)):
        if indices := [index for index, each in enumerate(is_varied) if each == kind]:
            chosen = [generators[index] for index in indices]
            frames, flow = render(chosen, materials, size, max_motion, max_objects)
            scenes.update(zip(indices, zip(frames, flow, strict=True), strict=True))
    all_frames, flows = zip(*(scenes[index] for index in range(len(generators))), strict=True)
    return torch.stack(all_frames), torch.stack(flows)


def render_camera_scenes(
    generators: Sequence[np.random.Generator],
    materials: Materials,
    size: tuple[int, int],
    max_motion: float,
    max_objects: int,
) -> tuple[Tensor, Tensor]:
    """Render calm scenes with half as many objects, and add the faults of a camera and a codec."""
    objects = (max_objects + 1) // 2
    rng = scene_rng(generators, materials, objects + 2)  # The codec needs random numbers too.
    renderer = _CalmSceneRenderer(rng, materials, size, max_motion, objects)
    frames, flow = renderer.render()
    _drift_exposure(rng, frames)
    _add_sensor_noise(rng, frames, white_noise(generators, frames))
    is_picture = _picture_between_bars(rng, size, frames.device)
    frames, flow = frames.clamp_(0, 255) * is_picture[:, None], flow * is_picture
    is_compressed = rng.bernoulli(0.75, 1, *PER_SCENE)
    frames = compress(rng, frames, flow).where(is_compressed, frames)
    return frames.clamp_(0, 255).round_(), flow


class _CalmSceneRenderer(SceneRenderer):
    """Renders scenes with faint surfaces and soft shadows, from a camera that is mostly steady."""

    veil_share = 0.2

    def __init__(
        self,
        rng: BatchedRNG,
        materials: Materials,
        size: tuple[int, int],
        max_motion: float,
        objects: int,
    ) -> None:
        super().__init__(rng, materials, size, max_motion, objects)
        kind = rng.rand(*PER_SCENE)
        is_still, is_panning = kind < 0.42, kind < 0.8
        # A cut-out's ground has one colour. Nothing there shows motion, so it must be still.
        self.is_cut_out = kind < 0.08
        positions = self.nodes / self.nodes[-1, -1].abs().clamp_min(1)
        rotation_and_zoom = 0.3 * rng.rand(*PER_SCENE) ** 2 * rng.complex_normal(*PER_SCENE)
        pan = rng.unit_complex(*PER_SCENE) + rotation_and_zoom * positions
        pan = pan * max_motion * rng.log_uniform(1 / 200, 1 / 4, *PER_SCENE)
        self.camera = (pan * ~is_still).where(is_panning, self.camera)
        self.colours = torch.cat([self.colours[:, :1], _fade(rng, self.colours[:, 1:])], 1)
        self.shadow_darkness = rng.uniform(0.05, 0.6, *PER_SCENE) * rng.bernoulli(0.45, *PER_SCENE)
        self.shadow_softness = (1.5 * rng.rand(*PER_SCENE)).clamp_max(1)
        self.shadow_offset = 5 * rng.rand(*PER_SCENE) * rng.normal(2, 1, 1)

    def composite(self, frames: Tensor, colours: Tensor, alpha: Tensor) -> None:
        """Draw an object and its shadow, which moves with it over ground that does not."""
        outline = F.avg_pool2d(alpha.reshape(-1, 2, *self.size), _SHADOW_STRIDE, ceil_mode=True)
        soft = outline
        for _ in range(2):
            soft = F.avg_pool2d(soft, 7, 1, 3, count_include_pad=False)
        shadow = warp(outline.lerp(soft, self.shadow_softness), self.shadow_offset.expand_as(soft))
        light = F.interpolate(1 - self.shadow_darkness * shadow, self.size, mode="bilinear")
        super().composite(frames.mul_(light.view_as(alpha)), colours, alpha)

    def background_sprite(self) -> Tensor:
        """Return a texture that is mostly faint, like a road or a wall, with one clearer region."""
        rng, size = self.rng, (self.side, self.side)
        sprite = super().background_sprite()[:, 0]
        mean = sprite.mean((2, 3), keepdim=True)
        shading = F.interpolate(F.adaptive_avg_pool2d(sprite, 4) - mean, size, mode="bilinear")
        contrast = rng.log_uniform(0.04, 0.6, *PER_SCENE).where(rng.bernoulli(0.75, *PER_SCENE), 1)
        faint = mean + contrast * (sprite - mean) + 0.5 * rng.rand(*PER_SCENE) ** 2 * shading

        shapes = self.materials.masks[rng.randint(len(self.materials.masks), 1)][:, 0] / 255
        steps = torch.linspace(-1, 1, self.side, device=sprite.device)
        placement = rng.unit_complex(1, 1) * rng.log_uniform(0.4, 2.5, 1, 1)
        grid = 0.7 * rng.complex_normal(1, 1) + placement * (steps + 1j * steps[:, None])
        region = F.grid_sample(shapes, torch.view_as_real(grid), align_corners=False)
        clear = faint.lerp(sprite, rng.rand(*PER_SCENE) ** 2) + 0.15 * rng.normal(*PER_SCENE)
        sprite = faint.lerp(clear, region * rng.bernoulli(0.7, *PER_SCENE))

        ground = rng.uniform(0, 1.3, 3, 1, 1) * rng.bernoulli(0.4, *PER_SCENE)  # mostly black
        return ground.where(self.is_cut_out, sprite)[:, None]


def _fade(rng: BatchedRNG, colours: Tensor) -> Tensor:
    """Make some of the objects nearly plain, like a car's roof. See `sample_appearance`."""
    per_layer = (colours.shape[1], 1, 1)
    mixing, offset = colours.split([3, 1], -1)
    contrast = rng.log_uniform(0.03, 0.5, *per_layer)
    lost_mean = (1 - contrast) * 255 * _TEXTURE_MEAN * mixing.sum(-1, keepdim=True)
    faded = torch.cat([mixing * contrast, offset + lost_mean + 0.2 * rng.normal(*per_layer)], -1)
    return faded.where(rng.bernoulli(0.35, *per_layer), colours)


def _drift_exposure(rng: BatchedRNG, frames: Tensor) -> None:
    """Change the exposure and the white balance of frame 2, in place."""
    exposure = 0.2 * rng.rand(*PER_SCENE) ** 2 * rng.normal(*PER_SCENE)
    white_balance = 0.04 * rng.rand(*PER_SCENE) ** 2 * rng.normal(3, 1, 1)
    frames[:, :, 1] *= (exposure + white_balance).exp()


def _add_sensor_noise(rng: BatchedRNG, frames: Tensor, noise: Tensor) -> None:
    """Add noise that grows with the brightness and is partly grey, in place."""
    noise = noise.lerp(noise[:, :1], rng.rand(1, *PER_SCENE))
    level = rng.log_uniform(0.3, 7, 1, *PER_SCENE) * rng.bernoulli(0.85, 1, *PER_SCENE)
    variance = frames.clamp_min(0) / 128 + 0.3 * rng.bernoulli(0.5, 1, *PER_SCENE)
    frames.addcmul_(noise, level * variance.sqrt_())


def _picture_between_bars(rng: BatchedRNG, size: tuple[int, int], device: torch.device) -> Tensor:
    """Return a B×1×H×W mask that is false on black bars, which a few scenes have."""
    down, across = (torch.linspace(-1, 1, side, device=device).abs() for side in size)
    bars = rng.uniform(0.05, 0.35, 2, 1, 1) * rng.bernoulli(0.05, 2, 1, 1)
    return (down[:, None] <= 1 - bars[:, :1]) & (across <= 1 - bars[:, 1:])
