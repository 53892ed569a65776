"""Scenes that are varied enough to teach a model real footage, a whole batch at a time.

Frame 2 shows each layer at rest, and frame 1 looks it up at x + flow(x). So the flow is exact,
whatever its shape. Points are complex numbers, x + iy, in pixels from the middle of the frame.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runner_flow.datasets.synthetic.materials import Materials
from runner_flow.datasets.synthetic.motion import camera_flow, object_flows, scene_speed
from runner_flow.datasets.synthetic.rng import Dice
from runner_flow.datasets.synthetic.sprites import blurred, choose_looks, cut

_NODE_SPACING = 8
_DRAWS_A_LAYER = 320
_ONE = (1, 1, 1)


def render_scenes(
    generators: Sequence[np.random.Generator],
    materials: Materials,
    size: tuple[int, int],
    max_motion: float,
    most_objects: int,
) -> tuple[Tensor, Tensor]:
    """B×3×2×H×W frames from 0 to 255 and B×2×H×W flow, on the device of the materials."""
    device = materials.textures.device
    dice = Dice(generators, _DRAWS_A_LAYER * (most_objects + 2), device)
    stage = _Stage(dice, materials, size, max_motion, most_objects)
    frames, flow = stage.background()
    if most_objects:
        stage.add_objects(frames, flow)
    frames = _as_photographed(dice, frames.unflatten(2, (2, -1)))
    grain, source = torch.empty_like(frames), torch.Generator(device)
    for own, generator in zip(grain, generators, strict=True):
        own.normal_(generator=source.manual_seed(int(generator.integers(2**62))))
    frames.addcmul_(grain, 8 * dice.share(1, *_ONE) ** 4)
    return frames.clamp_(0, 255).round_(), flow


class _Stage:
    """What a scene's layers share. Frames are B×3×2H×W here, with the second below the first."""

    def __init__(
        self, dice: Dice, materials: Materials, size: tuple[int, int], fastest: float, objects: int
    ) -> None:
        self.dice, self.materials, self.size = dice, materials, size
        self.fastest, self.objects = fastest, objects
        device = materials.textures.device
        down, across = (
            torch.linspace(-1, 1, side // _NODE_SPACING + 2, device=device) * (side - 1) / 2
            for side in size
        )
        self.nodes = across + 1j * down[:, None]
        self.side = 64 * math.ceil(max(size) / 56)  # of the background; an object's is half
        self.speed = scene_speed(dice, fastest, *_ONE)
        self.camera = camera_flow(dice, self.nodes, self.speed)
        self.exposure = 0.7 * dice.share(*_ONE) ** 1.5 * dice.happens(0.45, *_ONE)
        self.textures, self.colours = choose_looks(dice, objects + 1, len(materials.textures))

    def background(self) -> tuple[Tensor, Tensor]:
        dice = self.dice
        lens = (0.05 * dice.scatter(*_ONE)).exp()
        textures = self.materials.textures[self.textures[:, :1]]
        sprite = cut(dice, textures, self.colours[:, :1], self.side, dice.factor(0.45, 1.8, *_ONE))
        usual = self.camera.mean((2, 3), keepdim=True)
        sprite = blurred(sprite, self._streak(usual) * lens, self._softness(1))
        grid = self._grids(self.camera, usual / 2, lens * (2 / self.side))[:, 0]
        frames = self._look_up(sprite[:, 0], grid, "reflection")[0]
        return frames, self._at_pixels(_planes(self.camera)[:, 0])

    def add_objects(self, frames: Tensor, flow: Tensor) -> None:
        dice, side, each = self.dice, self.side // 2, (self.objects, 1, 1)
        spots = dice.between(-1, 1, self.objects, 1, 1, 2)
        centres = torch.complex(spots[..., 0] * self.size[1], spots[..., 1] * self.size[0]) / 2
        # A veil is fog, a shadow or a reflection: it is seen to move, but its flow does not count.
        is_veil = dice.happens(0.08, *each)
        scale = dice.between(0.2, 2.2, *each).where(~is_veil, dice.between(1, 3, *each))
        speed = self.speed.where(dice.happens(0.8, *each), scene_speed(dice, self.fastest, *each))
        flows = object_flows(dice, self.nodes, self.camera, speed, centres, 0.4 * side * scale)
        fields = _planes(flows)
        usual = F.grid_sample(fields.flatten(0, 1), spots.flatten(0, 1), align_corners=True)
        usual = torch.complex(*usual.unbind(1)).view_as(centres)

        is_there = dice.share(*each) < dice.between(0.2, 1.3, *_ONE)
        opacity = is_there * dice.between(0.1, 0.5, *each).where(is_veil, 1)
        outlines = self.materials.outlines[dice.pick(len(self.materials.outlines), self.objects)]
        cover = F.interpolate(outlines[:, :, 0] * (opacity / 255), (side, side), mode="bilinear")
        textures = self.materials.textures[self.textures[:, 1:]]
        is_lit = ~(is_veil & dice.happens(0.4, *each))
        zoom = scale.sqrt() * dice.factor(0.5, 2, *each)
        sprites = cut(dice, textures, self.colours[:, 1:] * is_lit, side, zoom)
        lens = dice.direction(*each) / scale
        softness = self._softness(self.objects) / scale**2 + 0.15 * (scale**-2 - 1).relu()
        softness = softness.where(~is_veil, dice.factor(2, 80, *each))
        sprites = torch.cat([sprites, cover[:, :, None]], 2)
        sprites = blurred(sprites, self._streak(usual) * lens, softness)
        grids = self._grids(flows, centres + usual, lens * (2 / side))

        for layer in range(self.objects):
            seen, grid = self._look_up(sprites[:, layer], grids[:, layer], "zeros")
            frames.lerp_(seen[:, :3], seen[:, 3:])
            # The flow has the sharp outline, also where the picture is blurred.
            first = grid[:, : self.size[0]]
            solid = F.grid_sample(cover[:, layer, None], first, align_corners=False) > 0.5
            torch.where(solid, self._at_pixels(fields[:, layer]), flow, out=flow)

    def _streak(self, motion: Tensor) -> Tensor:
        streak = motion * self.exposure
        return streak / (streak.abs() / (self.side / 16)).clamp_min(1)

    def _softness(self, layers: int) -> Tensor:
        """Most layers are sharpened a little, which makes up for being sampled twice."""
        dice, each = self.dice, (layers, 1, 1)
        return dice.factor(0.3, 9, *each).where(dice.happens(0.2, *each), -0.15 * dice.share(*each))

    def _grids(self, flows: Tensor, centres: Tensor, lens: Tensor) -> Tensor:
        """B×L×2×2×h×w: for x and y, and for each frame, where the nodes are in the sprite."""
        at_rest = (self.nodes - centres) * lens
        return torch.stack([_planes(at_rest + flows * lens), _planes(at_rest)], 3)

    def _look_up(self, sprite: Tensor, coarse: Tensor, beyond: str) -> tuple[Tensor, Tensor]:
        grid = self._at_pixels(coarse.flatten(1, 2)).view(len(sprite), 2, -1, self.size[1])
        grid = grid.permute(0, 2, 3, 1)
        return F.grid_sample(sprite, grid, padding_mode=beyond, align_corners=False), grid

    def _at_pixels(self, coarse: Tensor) -> Tensor:
        return F.interpolate(coarse.contiguous(), self.size, mode="bilinear", align_corners=True)


def _planes(points: Tensor) -> Tensor:
    return torch.stack([points.real, points.imag], 2)


def _as_photographed(dice: Dice, frames: Tensor) -> Tensor:
    """From 0..1 to 0..255, in uneven light that may change between the frames."""
    change = 0.15 * dice.share(*_ONE) ** 3 * (dice.normal(2, 5, 5) + dice.normal(2, 1, 1))
    light = (0.4 * dice.share(*_ONE) * dice.normal(1, 5, 5) + change).exp()
    light = light * 1.15 * 2 ** (-2.5 * dice.share(*_ONE) ** 2.5)
    light = F.interpolate(255 * light, frames.shape[-2:], mode="bilinear", align_corners=True)
    greyness = (dice.between(-0.8, 1.15, 1, *_ONE)).clamp(0, 1)
    frames = frames.lerp(frames.mean(1, keepdim=True), greyness).clamp_(min=0)
    return frames.pow_(dice.factor(0.7, 1.6, 1, *_ONE)).mul_(light[:, None])
