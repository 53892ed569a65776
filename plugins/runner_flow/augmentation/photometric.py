"""Photometric augmentation of 3×T×H×W frames. It does not change the flow."""

import math

import torch
from torch import Tensor

from runner_flow.augmentation.rng import bernoulli, randint, uniform

_LUMA = torch.tensor([0.299, 0.587, 0.114])
_BOX_SIDES = (50, 99)


def grey(frames: Tensor) -> Tensor:
    """Return the luma of frames whose first dimension is RGB."""
    return torch.tensordot(_LUMA, frames, dims=1)


def recolour(frames: Tensor, strength: float, hue: float, asymmetric: float) -> Tensor:
    """Apply colour jitter to all frames: the same, or with probability `asymmetric` different."""
    if bernoulli(asymmetric):
        return torch.stack([_jitter(frame, strength, hue) for frame in frames.unbind(1)], 1)
    return _jitter(frames, strength, hue)


def _jitter(pixels: Tensor, strength: float, hue: float) -> Tensor:
    """Jitter brightness, contrast, saturation and hue, in random order."""
    # The first three scale the distance from an anchor: black, the mean grey, the pixel's grey.
    anchors = (lambda _: 0, lambda rgb: grey(rgb).mean(), grey)
    for change in torch.randperm(4).tolist():
        if change < len(anchors):
            anchor = anchors[change](pixels)
            pixels = anchor + uniform(1 - strength, 1 + strength) * (pixels - anchor)
        elif hue:
            pixels = rotate_hue(pixels, uniform(-hue, hue))
        pixels = pixels.clamp(0, 255)
    return pixels


def rotate_hue(pixels: Tensor, turns: float) -> Tensor:
    """Rotate colours about the grey axis. A third of a turn maps red to green."""
    cos, sin = math.cos(2 * math.pi * turns), math.sin(2 * math.pi * turns)
    identity = torch.eye(3)
    cross_product = identity.roll(1, 0) - identity.roll(-1, 0)
    rotation = cos * identity + (1 - cos) / 3 + sin / 3**0.5 * cross_product
    return torch.tensordot(rotation, pixels, dims=1)


def erase(frames: Tensor, probability: float) -> Tensor:
    """Fill random boxes in frame 2 with its mean colour, to simulate occlusion."""
    if not bernoulli(probability):
        return frames
    frames, mean = frames.clone(), frames[:, -1].mean((1, 2), keepdim=True)
    for _ in range(randint(1, 2)):
        top, left = (randint(0, side - 1) for side in frames.shape[2:])
        height, width = randint(*_BOX_SIDES), randint(*_BOX_SIDES)
        frames[:, -1, top : top + height, left : left + width] = mean
    return frames


def add_noise(frames: Tensor, max_std: float) -> Tensor:
    """Add Gaussian noise whose standard deviation is random, up to `max_std`."""
    return (frames + uniform(0, max_std) * torch.randn_like(frames)).clamp(0, 255)
