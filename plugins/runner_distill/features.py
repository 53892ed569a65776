"""The modules that compare a student's layer with a teacher's: aligner and discriminator."""

import re
from typing import Annotated

import torch.nn.functional as F
from torch import Tensor, nn

from runner import Rule, UserError, between

Kernel = Annotated[int, Rule("odd, from 1 to 15", lambda size: size in range(1, 16, 2))]


class PatchDiscriminator(nn.Module):
    """A PatchGAN discriminator that tells a teacher's feature maps from a student's.

    Three convolutions turn B×C×H×W features into B×1×H×W logits, one for each patch. A high logit
    means that the patch looks like the teacher's, and a low one like the student's.

    Args:
        kernel_size: The kernel size of the first two convolutions, which sets the patch size.
        width: The number of hidden channels.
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
    """Makes a teacher's and a student's feature maps comparable, by giving them the same shape.

    The larger map is average-pooled, and a 1×1 convolution adapts the student's channels if needed.
    Both maps are divided by the root mean square of the teacher's example features. With
    `standardise`, each of the teacher's channels gets a mean of 0 and a variance of 1 instead, and
    there is always an adapter.
    """

    scale: Tensor

    def __init__(self, teacher: Tensor, student: Tensor, standardise: bool = False) -> None:
        super().__init__()
        teacher, student = _as_feature_map(teacher), _as_feature_map(student)
        self.channels = teacher.shape[1]
        needs_adapter = standardise or student.shape[1] != self.channels
        self.adapter = (
            nn.Conv2d(student.shape[1], self.channels, 1) if needs_adapter else nn.Identity()
        )
        self.norm = nn.BatchNorm2d(self.channels, eps=1e-3, affine=False) if standardise else None
        self.register_buffer("scale", teacher.square().mean().sqrt().clamp(min=1e-3).cpu())

    def forward(self, teacher: Tensor, student: Tensor) -> tuple[Tensor, Tensor]:
        teacher, student = _as_feature_map(teacher), _as_feature_map(student)
        height, width = map(min, teacher.shape[2:], student.shape[2:])
        teacher, student = _pool_to(teacher, height, width), _pool_to(student, height, width)
        if self.norm:
            if self.training and teacher[:, 0].numel() == 1:
                raise UserError("--strategy_standardise: vectors need batches of at least two")
            return self.norm(teacher), self.adapter(student)
        return teacher / self.scale, self.adapter(student / self.scale)


def feature_gap(teacher: Tensor, student: Tensor) -> Tensor:
    """Return the mean cosine distance of two B×C×H×W feature maps, with channel means removed."""
    if teacher[0, 0].numel() > 1:
        teacher, student = (each - each.mean((2, 3), keepdim=True) for each in (teacher, student))
    return 1 - F.cosine_similarity(teacher.flatten(1), student.flatten(1)).mean()


def parse_pair(pair: str) -> tuple[str, str]:
    """Split TEACHER:STUDENT into the two layer names. A single name stands for both."""
    if not (match := re.fullmatch(r"\s*([^:\s,]+)\s*(?::\s*([^:\s,]+)\s*)?", pair)):
        raise UserError(f"expected TEACHER:STUDENT or one name for both, not {pair!r}", "pairs")
    return match[1], match[2] or match[1]


def _pool_to(features: Tensor, height: int, width: int) -> Tensor:
    if features.shape[2:] == (height, width):
        return features
    return F.adaptive_avg_pool2d(features, (height, width))


def _as_feature_map(features: Tensor) -> Tensor:
    """Reshape a layer's output to B×C×H×W: B×C vectors to B×C×1×1, B×N×C tokens to B×C×N×1."""
    if features.ndim < 2:
        raise UserError("a layer's output needs a dimension for its channels", "pairs")
    if features.ndim == 3:
        features = features.transpose(1, 2)
    height = features.shape[2] if features.ndim > 2 else 1
    return features.reshape(*features.shape[:2], height, -1)
