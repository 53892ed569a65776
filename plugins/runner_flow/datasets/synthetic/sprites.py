"""Sprites for the layers of synthetic scenes: recoloured texture crops, with optional blur."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_flow.datasets.synthetic.materials import TEXTURE_SIDE
from runner_flow.datasets.synthetic.rng import BatchedRNG


def sample_appearance(rng: BatchedRNG, layers: int, textures: int) -> tuple[Tensor, Tensor]:
    """Choose a random texture and colour transform for each of the L layers in B scenes.

    Returns B×L texture indices, and B×L×3×4 affine colour matrices that also rescale to 0..1.
    """
    mixing = torch.eye(3, device=rng.rand(1).device).expand(3, 3)
    mixing = mixing + 0.5 * rng.normal(layers, 3, 3) * rng.rand(layers, 1, 1) ** 2
    mixing = mixing * 1.4 * 2 ** (-3.5 * rng.rand(layers, 1, 1) ** 2.5)
    middle = rng.uniform(0.25, 0.7, layers, 1, 1) + 0.07 * rng.normal(layers, 3, 1)
    colours = torch.cat([mixing / 255, middle - 0.45 * mixing.sum(-1, keepdim=True)], -1)
    chosen = rng.randint(textures, layers)
    # In real scenes many things look like what is behind them.
    blends_in = rng.rand(layers) < rng.rand(1) ** 2
    chosen = chosen.where(~blends_in, chosen[:, :1])
    colours = colours.where(~blends_in[..., None, None], colours[:, :1])
    return chosen, colours


def crop_textures(
    rng: BatchedRNG, textures: Tensor, colours: Tensor, side: int, zoom: Tensor
) -> Tensor:
    """Crop B×L×3×side×side sprites from B×L×3×S×S textures, shrunk by the B×L×1×1 `zoom`."""
    per_layer = (textures.shape[1], 1, 1)
    steps = torch.arange(side, device=textures.device) - side / 2
    rotation = rng.unit_complex(*per_layer).where(rng.bernoulli(0.6, *per_layer), 1)
    centre = 0.4 * rng.complex_normal(*per_layer)
    grid = torch.addcmul(centre, rotation * zoom * (2 / TEXTURE_SIDE), steps + 1j * steps[:, None])
    pieces = F.grid_sample(
        textures.flatten(0, 1).float(),
        torch.view_as_real(grid).flatten(0, 1),
        padding_mode="reflection",
        align_corners=False,
    )
    mixing, offset = colours.flatten(0, 1).split([3, 1], -1)
    return torch.baddbmm(offset, mixing, pieces.flatten(2)).view(-1, per_layer[0], 3, side, side)


def blur(sprites: Tensor, streak: Tensor, variance: Tensor) -> Tensor:
    """Apply motion blur and Gaussian blur to B×L×C×S×S sprites.

    `streak` is the motion blur vector as x + iy, and `variance` is the Gaussian's; a negative one
    sharpens. Both are B×L×1×1. With the FFT, a long streak costs no more than a short one.
    """
    side, device = sprites.shape[-1], sprites.device
    across = torch.fft.rfftfreq(side, device=device)
    down = torch.fft.fftfreq(side, device=device)[:, None]
    response = (streak.real * across + streak.imag * down).sinc()
    response = response * (-2 * math.pi**2 * variance * (across**2 + down**2)).exp()
    result: Tensor = torch.fft.irfft2(torch.fft.rfft2(sprites) * response[:, :, None], (side, side))
    return result
