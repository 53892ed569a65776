"""Random flow fields for the background and the objects of synthetic scenes.

Flow and positions are complex numbers, x + iy. `nodes` is a coarse h×w grid of positions, in pixels
from the centre of the frame.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_flow.datasets.synthetic.rng import BatchedRNG

#: The fastest scenes move 2**_OCTAVES times as far as the slowest.
_OCTAVES = 7


def scene_speed(rng: BatchedRNG, max_motion: float, *shape: int) -> Tensor:
    """Sample speeds in pixels from `max_motion` / 128 to `max_motion`, nearly log-uniformly.

    Fast speeds are a little more likely. The result is B×`shape`.
    """
    return max_motion * 2 ** (-_OCTAVES * rng.rand(*shape) ** 1.5)


def camera_flow(rng: BatchedRNG, nodes: Tensor, speed: Tensor) -> Tensor:
    """Sample the background's flow, B×1×h×w.

    It combines a pan, rotation, zoom and shear with the parallax of moving through a room of three
    planes.
    """
    per_scene = (1, 1, 1)
    positions = nodes / nodes[-1, -1].abs().clamp_min(1)
    flow = rng.unit_complex(*per_scene) * rng.rand(*per_scene) ** 1.5
    strength = rng.rand(*per_scene)
    rotation_and_zoom = 0.25 * rng.complex_normal(*per_scene) * positions
    shear = 0.1 * rng.complex_normal(*per_scene) * positions.conj()
    flow = flow + strength * (rotation_and_zoom + shear)

    ahead = positions - 0.2 * rng.complex_normal(*per_scene)
    floor = (1j + 0.2 * rng.complex_normal(*per_scene)) * rng.uniform(0, 2, *per_scene)
    slopes = torch.cat([floor, 0.5 * rng.complex_normal(2, 1, 1)], 1)
    inverse_depth = (ahead * slopes.conj()).real.amax(1, keepdim=True).relu()
    inverse_depth = inverse_depth + 0.2 * rng.rand(*per_scene)
    sideways = 0.3 * rng.complex_normal(*per_scene)
    parallax = inverse_depth * (sideways + rng.uniform(-0.4, 1.2, *per_scene) * ahead)
    travels = rng.bernoulli(0.45, *per_scene)
    flow = flow.where(~travels, flow * rng.rand(*per_scene) ** 2 + parallax)

    sway = _deformation(rng, 1, nodes, speed) * rng.bernoulli(0.4, *per_scene)
    return (speed * flow + sway) * rng.bernoulli(0.88, *per_scene)  # Some cameras are static.


def object_flows(
    rng: BatchedRNG, nodes: Tensor, camera: Tensor, speed: Tensor, centres: Tensor, radii: Tensor
) -> Tensor:
    """Sample the complex B×L×h×w flows of L objects. Static ones move mainly by parallax."""
    per_layer = (centres.shape[1], 1, 1)
    speed = speed * rng.rand(*per_layer) ** 1.3
    spin = (0.35 * speed / radii).clamp_max(0.22) * rng.rand(*per_layer)
    around = nodes - centres
    own = speed * rng.unit_complex(*per_layer) + _deformation(rng, per_layer[0], nodes, speed)
    rotation_and_zoom = rng.complex_normal(*per_layer) * around
    shear = 0.5 * rng.complex_normal(*per_layer) * around.conj()
    own = own + spin * (rotation_and_zoom + shear)
    is_static = rng.bernoulli(0.25, *per_layer)
    follows = rng.uniform(1, 1.6, *per_layer).where(is_static, rng.bernoulli(0.6, *per_layer))
    return follows * camera + own * (1 - 0.9 * is_static)


def _deformation(rng: BatchedRNG, layers: int, nodes: Tensor, speed: Tensor) -> Tensor:
    """Sample a smooth non-rigid flow per layer, weak enough that no layer folds over itself."""
    total = torch.zeros_like(nodes)
    for knots in (4, 9):
        field = rng.normal(2 * layers, knots, knots)
        field = F.interpolate(field, nodes.shape, mode="bicubic", align_corners=True)
        limit = (0.8 * speed / knots).minimum(0.25 * nodes[-1, -1].abs() / knots)
        total = total + torch.complex(*field.chunk(2, 1)) * limit * rng.rand(layers, 1, 1) ** 2
    return total
