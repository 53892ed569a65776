"""Changes to 3×2×H×W frames that leave the flow as it is."""

import math

import torch
from torch import Tensor

from runner_flow.augmentation.rng import happens, uniform, whole_number

_LUMA = torch.tensor([0.299, 0.587, 0.114])
_BOX_SIDES = (50, 99)


def grey(frames: Tensor) -> Tensor:
    return torch.tensordot(_LUMA, frames, dims=1)


def recolour(frames: Tensor, strength: float, hue: float, apart: float) -> Tensor:
    if happens(apart):
        return torch.stack([_jitter(frame, strength, hue) for frame in frames.unbind(1)], 1)
    return _jitter(frames, strength, hue)


def _jitter(pixels: Tensor, strength: float, hue: float) -> Tensor:
    """Four changes in random order. Three of them are a move towards or away from something."""
    anchors = (lambda _: 0, lambda rgb: grey(rgb).mean(), grey)
    for change in torch.randperm(4).tolist():
        if change < len(anchors):
            anchor = anchors[change](pixels)
            pixels = anchor + uniform(1 - strength, 1 + strength) * (pixels - anchor)
        elif hue:
            pixels = turn_hue(pixels, uniform(-hue, hue))
        pixels = pixels.clamp(0, 255)
    return pixels


def turn_hue(pixels: Tensor, turns: float) -> Tensor:
    """A rotation about the grey axis: a third of a turn makes red green."""
    cos, sin = math.cos(2 * math.pi * turns), math.sin(2 * math.pi * turns)
    same = torch.eye(3)
    across = same.roll(1, 0) - same.roll(-1, 0)
    return torch.tensordot(cos * same + (1 - cos) / 3 + sin / 3**0.5 * across, pixels, dims=1)


def erase(frames: Tensor, chance: float) -> Tensor:
    """Hide parts of frame 2 under its mean colour, as if something had come in front."""
    if not happens(chance):
        return frames
    frames, mean = frames.clone(), frames[:, 1].mean((1, 2), keepdim=True)
    for _ in range(whole_number(1, 2)):
        top, left = (whole_number(0, side - 1) for side in frames.shape[2:])
        height, width = whole_number(*_BOX_SIDES), whole_number(*_BOX_SIDES)
        frames[:, 1, top : top + height, left : left + width] = mean
    return frames


def add_noise(frames: Tensor, most: float) -> Tensor:
    return (frames + uniform(0, most) * torch.randn_like(frames)).clamp(0, 255)
