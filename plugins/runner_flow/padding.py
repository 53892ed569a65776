"""Pad frames to a size that a model accepts, and remove the padding from its flow."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from runner import UserError, hooks_of
from runner_flow.hooks import FlowModelHooks


@dataclass(frozen=True)
class Padding:
    """The margins, in pixels, that bring frames to a size that a model accepts."""

    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0

    @classmethod
    def to_multiple(
        cls, height: int, width: int, multiple: int, min_size: tuple[int, int] = (1, 1)
    ) -> "Padding":
        """Return centred padding that makes each side divisible by `multiple` and ≥ `min_size`."""
        rows = _round_up(max(height, min_size[0]), multiple) - height
        columns = _round_up(max(width, min_size[1]), multiple) - width
        return cls(columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)

    @classmethod
    def for_model(cls, model: nn.Module, height: int, width: int) -> "Padding":
        """Return the margins that the model's `size_multiple` and `smallest_size` require."""
        hooks = hooks_of(model, FlowModelHooks)
        multiple, given = hooks.size_multiple, hooks.smallest_size
        min_size = tuple(given) if isinstance(given, tuple | list) else (given, given)
        if len(min_size) != 2 or not all(type(n) is int and n > 0 for n in (multiple, *min_size)):
            raise UserError(
                f"--model {type(model).__name__}: its size_multiple ({multiple}) and smallest_size "
                f"({given}) must be whole numbers from 1; smallest_size may be a height and a width"
            )
        return cls.to_multiple(height, width, multiple, min_size)

    def repeat_edges(self, frames: Tensor) -> Tensor:
        """Pad B×3×T×H×W frames, or B×2×H×W flow, by replicating the edges."""
        if self == Padding():
            return frames
        margins = (self.left, self.right, self.top, self.bottom)
        padded = F.pad(frames.flatten(1, -3), margins, mode="replicate")
        return padded.unflatten(1, frames.shape[1:-2])

    def add_zeros(self, field: Tensor) -> Tensor:
        """Pad the last two dimensions with zeros."""
        return F.pad(field, (self.left, self.right, self.top, self.bottom))

    def remove(self, field: Tensor) -> Tensor:
        """Crop the margins off the last two dimensions."""
        height, width = field.shape[-2:]
        return field[..., self.top : height - self.bottom, self.left : width - self.right]


def _round_up(side: int, multiple: int) -> int:
    return side + -side % multiple
