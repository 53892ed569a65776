"""Imitate a video codec with tensor operations, so that it also runs on a GPU.

As in H.264, colour is stored at half the resolution, and 8×8 blocks lose their small DCT
coefficients. Frame 2 is mostly coded as its difference from shifted blocks of frame 1.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_flow.datasets.synthetic.rng import BatchedRNG
from runner_flow.ops import warp

_BLOCK = 8
#: The side of the blocks that share a motion vector.
_MACROBLOCK = 16
#: A coefficient is rounded up only from 1 - _ROUNDING of a step, since zeros are cheap to store.
_ROUNDING = 0.25
#: Each field of random motion vectors: its regions along a side, and the range of its scale.
_WRONG_VECTORS = ((8, 0.5, 30), (3, 2, 40), (1, 6, 60))


def compress(rng: BatchedRNG, frames: Tensor, flow: Tensor) -> Tensor:
    """Return B×3×2×H×W frames from 0 to 255 as they would be decoded, at a random quality."""
    height, width = frames.shape[-2:]
    # Resizing and cropping move the blocks, so their grid starts anywhere.
    shifts = rng.randint(_MACROBLOCK, 2) * rng.bernoulli(0.6, 1)
    padding = (0, _MACROBLOCK + -width % _MACROBLOCK, 0, _MACROBLOCK + -height % _MACROBLOCK)
    planes = _roll(F.pad(torch.cat([frames.flatten(1, 2), flow], 1), padding, "replicate"), shifts)
    red, green, blue, flow = planes.chunk(4, 1)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue  # BT.601
    chroma = F.avg_pool2d(torch.cat([(blue - luma) / 1.772, (red - luma) / 1.402], 1), 2)

    step = 2.5 * (36 / 2.5) ** rng.rand(1, 1, 1).sqrt()  # Coarse steps have more to teach.
    first = _quantise(luma[:, :1], step)
    is_key_frame = rng.bernoulli(0.2, 1, 1, 1)
    predicted = _predict(rng, first, luma[:, 1:], flow) * ~is_key_frame
    luma = torch.cat([first, predicted + _quantise(luma[:, 1:] - predicted, step)], 1)
    luma = _deblock(luma, step * rng.uniform(-0.03, 0.1, 1, 1, 1).relu())
    chroma = F.interpolate(_quantise(chroma, step), scale_factor=2, mode="bilinear")

    blue, red = luma + 1.772 * chroma[:, :2], luma + 1.402 * chroma[:, 2:]
    green = (luma - 0.299 * red - 0.114 * blue) / 0.587
    decoded = _roll(torch.cat([red, green, blue], 1), -shifts)
    return decoded[..., :height, :width].unflatten(1, (3, 2))


def _predict(rng: BatchedRNG, first: Tensor, second: Tensor, flow: Tensor) -> Tensor:
    """Predict each macroblock of `second` from `first`, by the best of a few motion vectors.

    They are the true motion, none, and some wrong ones. An encoder only seeks a small difference,
    so on a flat surface the wrong ones often win, and move its faint texture. When the exposure
    changes, whole regions are copied from wherever the brightness was right.
    """
    true = -F.avg_pool2d(flow, _MACROBLOCK)
    predictions = [first, _shift_blocks(first, true)]
    errors = [_towards_brightness(predictions[1], second)]
    for regions, shortest, longest in _WRONG_VECTORS:
        errors.append(rng.normal(2, regions, regions) * rng.log_uniform(shortest, longest, 1, 1, 1))
    for error in errors:
        predictions.append(_shift_blocks(first, true + F.interpolate(error, true.shape[-2:])))
    stacked = torch.cat(predictions, 1)
    costs = F.avg_pool2d((stacked - second).abs(), _MACROBLOCK)
    # A vector is cheaper to store if the neighbours have it too.
    costs = costs.lerp(F.avg_pool2d(costs, 3, 1, 1), 0.8 * rng.rand(1, 1, 1))
    best = costs.argmin(1, keepdim=True)
    return stacked.gather(1, F.interpolate(best.float(), scale_factor=_MACROBLOCK).long())


def _shift_blocks(planes: Tensor, vectors: Tensor) -> Tensor:
    """Copy each macroblock from where its vector points, to a quarter of a pixel."""
    return warp(planes, F.interpolate((4 * vectors).round() / 4, scale_factor=_MACROBLOCK))


def _towards_brightness(first: Tensor, second: Tensor) -> Tensor:
    """Return B×2×4×4 vectors that point to where `first` is about as bright as `second` is here."""
    means = F.avg_pool2d(first, _MACROBLOCK)
    change = F.avg_pool2d(second, _MACROBLOCK) - means
    down, across = torch.gradient(means, spacing=_MACROBLOCK, dim=(2, 3))
    # Edges are left out, since an encoder would match them properly.
    slopes = torch.cat([across, down], 1) * (across.hypot(down) < 0.25)
    slopes, change = F.adaptive_avg_pool2d(slopes, 4), F.adaptive_avg_pool2d(change, 4)
    return (change * slopes / (slopes.square().sum(1, keepdim=True) + 1e-4)).clamp(-80, 80)


def _quantise(planes: Tensor, step: Tensor) -> Tensor:
    """Round the DCT coefficients of each block of B×C×H×W planes to multiples of `step`."""
    positions = torch.arange(_BLOCK, device=planes.device)
    basis = (math.pi / _BLOCK * positions[:, None] * (positions + 0.5)).cos()
    basis = basis / basis.norm(dim=1, keepdim=True)
    basis = torch.kron(basis, basis)
    blocks = F.pixel_unshuffle(planes[:, :, None], _BLOCK).flatten(3)
    multiples = basis @ blocks / step
    decoded = basis.T @ ((multiples + _ROUNDING * multiples.sign()).trunc() * step)
    return F.pixel_shuffle(decoded.unflatten(3, (planes.shape[2] // _BLOCK, -1)), _BLOCK)[:, :, 0]


def _deblock(planes: Tensor, limit: Tensor) -> Tensor:
    """Smooth the planes, but change no pixel by more than `limit`, so that true edges remain."""
    padded = F.pad(planes, (1, 1, 1, 1), "replicate")
    above_and_below = padded[..., :-2, 1:-1] + padded[..., 2:, 1:-1]
    smooth = (planes + above_and_below + padded[..., 1:-1, :-2] + padded[..., 1:-1, 2:]) / 5
    return smooth.clamp(planes - limit, planes + limit)


def _roll(planes: Tensor, shifts: Tensor) -> Tensor:
    """Roll each scene's C×H×W planes by its own shift. `shifts` is B×2: down, and to the right."""
    height, width = planes.shape[-2:]
    rows = (torch.arange(height, device=planes.device) - shifts[:, :1]) % height
    columns = (torch.arange(width, device=planes.device) - shifts[:, 1:]) % width
    indices = (rows[:, :, None] * width + columns[:, None]).flatten(1)[:, None]
    return planes.flatten(2).gather(2, indices.expand(-1, planes.shape[1], -1)).view_as(planes)
