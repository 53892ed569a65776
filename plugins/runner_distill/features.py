"""Matching one layer of the student with one of the teacher."""

import re
from typing import Annotated

import torch.nn.functional as F
from torch import Tensor, nn

from runner import Rule, UserError, between

Kernel = Annotated[int, Rule("odd, from 1 to 15", lambda size: size in range(1, 16, 2))]


class PatchDiscriminator(nn.Module):
    """Three convolutions that give each place of a feature map a logit: high for the teacher's.

    Args:
        kernel_size: Of the first two, and so how far around a place it looks.
        width: Their channels.
    """

    def __init__(
        self, channels: int, kernel_size: Kernel = 3, width: Annotated[int, between(1, 4096)] = 64
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(channels, width, kernel_size, padding=kernel_size // 2),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, width, kernel_size, padding=kernel_size // 2),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, 1, 1),
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features)


class FeatureAligner(nn.Module):
    """Brings both layers' outputs to one width and size, on a scale of about 1."""

    scale: Tensor

    def __init__(self, teacher: Tensor, student: Tensor) -> None:
        super().__init__()
        teacher, student = _as_map(teacher), _as_map(student)
        self.channels = teacher.shape[1]
        fits = student.shape[1] == self.channels
        self.adapter = nn.Identity() if fits else nn.Conv2d(student.shape[1], self.channels, 1)
        self.register_buffer("scale", teacher.square().mean().sqrt().clamp(min=1e-3).cpu())

    def forward(self, teacher: Tensor, student: Tensor) -> tuple[Tensor, Tensor]:
        teacher, student = _as_map(teacher), _as_map(student)
        height, width = map(min, teacher.shape[2:], student.shape[2:])
        teacher, student = (
            each
            if each.shape[2:] == (height, width)
            else F.adaptive_avg_pool2d(each, (height, width))
            for each in (teacher, student)
        )
        return teacher / self.scale, self.adapter(student / self.scale)


def feature_gap(teacher: Tensor, student: Tensor) -> Tensor:
    """1 − their correlation, after each channel's mean over the places is taken off."""
    if teacher[0, 0].numel() > 1:
        teacher, student = (each - each.mean((2, 3), keepdim=True) for each in (teacher, student))
    return 1 - F.cosine_similarity(teacher.flatten(1), student.flatten(1)).mean()


def parse_pair(pair: str) -> tuple[str, str]:
    """The teacher's and the student's."""
    if not (match := re.fullmatch(r"\s*([^:\s,]+)\s*(?::\s*([^:\s,]+)\s*)?", pair)):
        raise UserError(f"expected TEACHER:STUDENT or one name for both, not {pair!r}", "pairs")
    return match[1], match[2] or match[1]


def _as_map(features: Tensor) -> Tensor:
    """B×C×H×W. A vector is one place, and tokens of B×N×C are a column of them."""
    if features.ndim < 2:
        raise UserError("a layer's output needs a dimension for its channels", "pairs")
    if features.ndim == 3:
        features = features.transpose(1, 2)
    return features.reshape(*features.shape[:2], *(*features.shape[2:], 1)[:1], -1)
