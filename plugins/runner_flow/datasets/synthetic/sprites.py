"""The picture of each layer: a piece of a texture, in new colours and perhaps blurred."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_flow.datasets.synthetic.materials import TEXTURE_SIDE
from runner_flow.datasets.synthetic.rng import Dice


def choose_looks(dice: Dice, layers: int, textures: int) -> tuple[Tensor, Tensor]:
    """B×L textures, and B×L×3×4 affine maps of their colours, which also bring them to 0..1."""
    mixing = torch.eye(3, device=dice.share(1).device).expand(3, 3)
    mixing = mixing + 0.5 * dice.normal(layers, 3, 3) * dice.share(layers, 1, 1) ** 2
    mixing = mixing * 1.4 * 2 ** (-3.5 * dice.share(layers, 1, 1) ** 2.5)
    middle = dice.between(0.25, 0.7, layers, 1, 1) + 0.07 * dice.normal(layers, 3, 1)
    colours = torch.cat([mixing / 255, middle - 0.45 * mixing.sum(-1, keepdim=True)], -1)
    chosen = dice.pick(textures, layers)
    # In real scenes many things look like what is behind them.
    blends_in = dice.share(layers) < dice.share(1) ** 2
    return chosen.where(~blends_in, chosen[:, :1]), colours.where(
        ~blends_in[..., None, None], colours[:, :1]
    )


def cut(dice: Dice, textures: Tensor, colours: Tensor, side: int, zoom: Tensor) -> Tensor:
    """B×L×3×side×side from B×L×3×S×S textures, which are shrunk by B×L×1×1 `zoom`."""
    each = (textures.shape[1], 1, 1)
    steps = torch.arange(side, device=textures.device) - side / 2
    turn = dice.direction(*each).where(dice.happens(0.6, *each), 1) * zoom * (2 / TEXTURE_SIDE)
    grid = torch.addcmul(0.4 * dice.scatter(*each), turn, steps + 1j * steps[:, None])
    pieces = F.grid_sample(
        textures.flatten(0, 1).float(),
        torch.view_as_real(grid).flatten(0, 1),
        padding_mode="reflection",
        align_corners=False,
    )
    mixing, offset = colours.flatten(0, 1).split([3, 1], -1)
    return torch.baddbmm(offset, mixing, pieces.flatten(2)).view(-1, each[0], 3, side, side)


def blurred(sprites: Tensor, streak: Tensor, softness: Tensor) -> Tensor:
    """Along the complex `streak`, and by a Gaussian of the variance `softness`; both B×L×1×1.

    A variance below zero sharpens. By way of frequencies, a long streak costs no more than none.
    """
    side, device = sprites.shape[-1], sprites.device
    across = torch.fft.rfftfreq(side, device=device)
    down = torch.fft.fftfreq(side, device=device)[:, None]
    passed = (streak.real * across + streak.imag * down).sinc()
    passed = passed * (-2 * math.pi**2 * softness * (across**2 + down**2)).exp()
    whole: Tensor = torch.fft.irfft2(torch.fft.rfft2(sprites) * passed[:, :, None], (side, side))
    return whole
