"""Flow model outputs: the `Predictions` type, and checks of what a model returns."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor

from runner import UserError, warn
from runner_flow.padding import Padding

#: FlowNet's training outputs are in pixels divided by this.
FLOWNET_UNIT = 20.0
NOT_FINEST_FIRST = (
    "a plain tuple or list of flows, which is not flownet2-pytorch's (each smaller than the first, "
    "in pixels ÷ 20). To say which is the final flow, and that they are in pixels, return "
    "runner_flow.Predictions(flows) with the final one first"
)


class Predictions(tuple[Tensor, ...]):
    """The flows that a model returns in training: B×2×h×w, of any sizes, the final one first.

    Args:
        flows: The flows. Each covers the whole input.
        units: How many input pixels a value of 1 stands for: one number, or one for each flow.
        padding: The margins that were added to the input. The task fills this in.
    """

    units: tuple[float, ...]
    padding: Padding
    #: Whether the model returned a plain tuple or list, so that the units are a guess.
    is_plain = False
    #: Whether the model returned a list of iterations with the final one last.
    were_reversed = False

    def __new__(
        cls,
        flows: Iterable[Tensor],
        units: float | Sequence[float] = 1.0,
        padding: Padding | None = None,
    ) -> Self:
        self = super().__new__(cls, flows)
        self.units = tuple(units) if isinstance(units, Sequence) else (units,) * len(self)
        self.padding = padding or Padding()
        if not self or len(self.units) != len(self):
            raise ValueError(f"{len(self)} flows cannot have {len(self.units)} units")
        return self

    @classmethod
    def from_output(cls, output: Sequence[Tensor]) -> "Predictions":
        """Convert a model's tuple or list of outputs to `Predictions`, keeping only the flows.

        A plain tuple that looks like FlowNet's pyramid is taken to be in pixels ÷ 20.
        """
        if not isinstance(output, Predictions):
            output = cls(output, guess_unit(output))
        kept = [number for number, each in enumerate(output) if _is_flow(each)]
        if len(kept) == len(output):
            return output
        return cls([output[n] for n in kept], [output.units[n] for n in kept], output.padding)

    #: The earlier name of `from_output`.
    of = from_output

    def final(self, height: int, width: int) -> Tensor:
        """Return the final flow as B×2×height×width, in pixels and with the padding removed."""
        return self.at_full_size(0, height, width)

    def at_full_size(self, number: int, height: int, width: int) -> Tensor:
        """Return the flow at index `number` as B×2×height×width, in pixels and without padding."""
        margins = self.padding
        size = (margins.top + height + margins.bottom, margins.left + width + margins.right)
        flow = self[number] * self.units[number]
        if flow.shape[-2:] != size:
            flow = F.interpolate(flow, size, mode="bilinear", align_corners=False)
        return margins.remove(flow)


def as_predictions(output: Tensor | Sequence[Tensor]) -> Predictions:
    """Convert a model's output, one flow tensor or several, to `Predictions`."""
    return Predictions([output]) if isinstance(output, Tensor) else Predictions.from_output(output)


def final_flow(output: Any, like: Tensor) -> Tensor:
    """Return the final flow of any model output, in pixels and at the size of `like`."""
    if isinstance(output, Tensor):
        return output
    return Predictions.from_output(output).final(like.shape[-2], like.shape[-1])


def check_output(output: Any, frames: Tensor, model: str) -> None:
    """Raise UserError unless the output is one full-size flow, or several flows of any size."""
    full = (frames.shape[0], 2, *frames.shape[-2:])
    if isinstance(output, Tensor):
        if output.shape != full:
            raise UserError(
                f"--model {model}: it returned {tuple(output.shape)}, but full-size flow is "
                f"{full}{_shape_hint(tuple(output.shape), full)}"
            )
        return
    flows: Any = output if isinstance(output, tuple | list) and output else [None]
    are_tensors = all(isinstance(flow, Tensor) for flow in flows)
    if not (are_tensors and flows[0].ndim == 4 and flows[0].shape[:2] == full[:2]):
        raise UserError(
            f"--model {model}: it returned a {type(output).__name__} that is not flow; return "
            f"one tensor of {full} or, in training, a tuple of B×2×h×w flows"
        )
    if isinstance(output, Predictions):
        return
    if is_pyramid(flows):
        if len(flows) == 1 and flows[0].shape == full:
            warn(
                f"{model} returns its flow in a tuple or list, so it is multiplied by 20 as "
                "flownet2-pytorch's is; for flow in pixels, return the tensor itself"
            )
    elif is_not_finest_first(flows):
        warn(f"{model} returns {NOT_FINEST_FIRST}")
    else:  # the flow and something else, such as its confidence
        check_output(flows[0], frames, model)


def guess_unit(outputs: Sequence[Tensor]) -> float:
    return FLOWNET_UNIT if is_pyramid(outputs) else 1.0


def is_pyramid(outputs: Sequence[Tensor]) -> bool:
    """Return whether the outputs look like FlowNet's: a flow, followed by smaller flows."""
    return all(map(_is_flow, outputs[:2])) and not is_not_finest_first(outputs)


def _is_flow(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.shape[1] == 2


def is_not_finest_first(flows: Sequence[Tensor]) -> bool:
    """Return whether a later flow is at least as wide as `flows[0]`, unlike in a flow pyramid."""
    return any(_is_flow(flow) and flow.shape[-1] >= flows[0].shape[-1] > 1 for flow in flows[1:])


def _shape_hint(shape: tuple[int, ...], full: tuple[int, ...]) -> str:
    """Return advice for a flow of the wrong shape, to append to the error message."""
    if shape == (full[0], *full[2:], 2):
        return "; put u and v second, with permute(0, 3, 1, 2)"
    if len(shape) != 4 or shape[:2] != full[:2] or 0 in shape:
        return ""
    factor = full[3] / shape[3]
    if factor.is_integer() and shape[2] * factor == full[2]:
        return (
            f". That is 1/{factor:.0f} of the size: upsample it with F.interpolate(flow, "
            f'scale_factor={factor:.0f}, mode="bilinear"), and multiply it by {factor:.0f} if it '
            "is in cells of the small grid"
        )
    return "; pad its convolutions, and make size_multiple the product of its strides"
