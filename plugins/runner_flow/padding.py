from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Padding:
    """Margins that bring frames to a size that a model takes."""

    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0

    @classmethod
    def to_multiple(cls, height: int, width: int, multiple: int) -> "Padding":
        rows, columns = -height % multiple, -width % multiple
        return cls(columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)

    def repeat_edges(self, frames: Tensor) -> Tensor:
        """Pad B×3×2×H×W frames."""
        if self == Padding():
            return frames
        margins = (self.left, self.right, self.top, self.bottom)
        padded = F.pad(frames.flatten(1, 2), margins, mode="replicate")
        return padded.unflatten(1, frames.shape[1:3])

    def add_zeros(self, field: Tensor) -> Tensor:
        return F.pad(field, (self.left, self.right, self.top, self.bottom))

    def remove(self, field: Tensor) -> Tensor:
        height, width = field.shape[-2:]
        return field[..., self.top : height - self.bottom, self.left : width - self.right]
