"""Each layer's flow, as complex numbers x + iy on a coarse grid of `nodes` around zero."""

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_flow.datasets.synthetic.rng import Dice

#: The slowest scenes move this many octaves less than the fastest.
_OCTAVES = 7


def scene_speed(dice: Dice, max_motion: float, *shape: int) -> Tensor:
    """Every octave is common, and the fast ones a little more so."""
    return max_motion * 2 ** (-_OCTAVES * dice.share(*shape) ** 1.5)


def camera_flow(dice: Dice, nodes: Tensor, speed: Tensor) -> Tensor:
    """B×1×h×w: a pan, turn, zoom and shear, and a move through a room of three planes."""
    one = (1, 1, 1)
    places = nodes / nodes[-1, -1].abs().clamp_min(1)
    flow = dice.direction(*one) * dice.share(*one) ** 1.5
    flow = flow + dice.share(*one) * (
        0.25 * dice.scatter(*one) * places + 0.1 * dice.scatter(*one) * places.conj()
    )

    ahead = places - 0.2 * dice.scatter(*one)
    floor = (1j + 0.2 * dice.scatter(*one)) * dice.between(0, 2, *one)
    slopes = torch.cat([floor, 0.5 * dice.scatter(2, 1, 1)], 1)
    nearness = (ahead * slopes.conj()).real.amax(1, keepdim=True).relu() + 0.2 * dice.share(*one)
    parallax = nearness * (0.3 * dice.scatter(*one) + dice.between(-0.4, 1.2, *one) * ahead)
    travels = dice.happens(0.45, *one)
    flow = flow.where(~travels, flow * dice.share(*one) ** 2 + parallax)

    sway = _bending(dice, 1, nodes, speed) * dice.happens(0.4, *one)
    return (speed * flow + sway) * dice.happens(0.88, *one)  # or it stands on a tripod


def object_flows(
    dice: Dice, nodes: Tensor, camera: Tensor, speed: Tensor, centres: Tensor, radii: Tensor
) -> Tensor:
    """B×L×h×w. Some objects are part of the set, and differ from it by being nearer."""
    each = (centres.shape[1], 1, 1)
    speed = speed * dice.share(*each) ** 1.3
    spin = (0.35 * speed / radii).clamp_max(0.22) * dice.share(*each)
    around = nodes - centres
    own = speed * dice.direction(*each) + _bending(dice, each[0], nodes, speed)
    own = own + spin * (dice.scatter(*each) * around + 0.5 * dice.scatter(*each) * around.conj())
    is_fixed = dice.happens(0.25, *each)
    follows = dice.between(1, 1.6, *each).where(is_fixed, dice.happens(0.6, *each))
    return follows * camera + own * (1 - 0.9 * is_fixed)


def _bending(dice: Dice, layers: int, nodes: Tensor, speed: Tensor) -> Tensor:
    """Smooth motion that is not rigid, too weak to fold a layer."""
    total = torch.zeros_like(nodes)
    for knots in (4, 9):
        field = dice.normal(2 * layers, knots, knots)
        field = F.interpolate(field, nodes.shape, mode="bicubic", align_corners=True)
        most = (0.8 * speed / knots).minimum(0.25 * nodes[-1, -1].abs() / knots)
        total = total + torch.complex(*field.chunk(2, 1)) * most * dice.share(layers, 1, 1) ** 2
    return total
