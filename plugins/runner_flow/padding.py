from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from runner import UserError


@dataclass(frozen=True)
class Padding:
    """Margins that bring frames to a size that a model takes."""

    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0

    @classmethod
    def to_multiple(
        cls, height: int, width: int, multiple: int, smallest: tuple[int, int] = (1, 1)
    ) -> "Padding":
        rows, columns = (
            max(side, least) - side + -max(side, least) % multiple
            for side, least in zip((height, width), smallest, strict=True)
        )
        return cls(columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)

    @classmethod
    def for_model(cls, model: nn.Module, height: int, width: int) -> "Padding":
        """By its `size_multiple`, and its `smallest_size`: one side, or height and width."""
        multiple, least = getattr(model, "size_multiple", 64), getattr(model, "smallest_size", 1)
        smallest = tuple(least) if isinstance(least, tuple | list) else (least, least)
        if len(smallest) != 2 or not all(type(n) is int and n > 0 for n in (multiple, *smallest)):
            raise UserError(
                f"--model {type(model).__name__}: its size_multiple ({multiple}) and smallest_size "
                f"({least}) must be whole numbers from 1; smallest_size may be a height and a width"
            )
        return cls.to_multiple(height, width, multiple, smallest)

    def repeat_edges(self, frames: Tensor) -> Tensor:
        """Pad B×3×2×H×W frames, or B×2×H×W flow."""
        if self == Padding():
            return frames
        margins = (self.left, self.right, self.top, self.bottom)
        padded = F.pad(frames.flatten(1, -3), margins, mode="replicate")
        return padded.unflatten(1, frames.shape[1:-2])

    def add_zeros(self, field: Tensor) -> Tensor:
        return F.pad(field, (self.left, self.right, self.top, self.bottom))

    def remove(self, field: Tensor) -> Tensor:
        height, width = field.shape[-2:]
        return field[..., self.top : height - self.bottom, self.left : width - self.right]
