"""Distilling a flow model: the teacher's view of a pair, and its flow as the student's target."""

from collections.abc import Mapping
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from runner import at_least, between
from runner_flow.items import CleanView
from runner_flow.losses import Output, RobustLoss, end_point_error
from runner_flow.predictions import final_flow


def clean_view_extras(view: CleanView, top: int, left: int) -> dict[str, Tensor]:
    """Return the extras that give a teacher the clean frames, for a student's crop at a corner."""
    shift = torch.tensor([[1, 0, left], [0, 1, top], [0, 0, 1]], dtype=torch.float64)
    first, second = view.transforms.double() @ shift
    maps = torch.stack([first, second.inverse()]).float()
    return {"teacher_inputs": view.frames.float(), "teacher_transforms": maps}


def to_student_view(
    flow: Tensor, error: Tensor, transforms: Tensor, size: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Resample a teacher's flow and expected error to the student's augmented crop.

    `transforms` is B×2×3×3: the affine map from the student's frame 1 to the teacher's, and that
    from the teacher's frame 2 to the student's.
    """
    rows, columns = (torch.arange(side, device=flow.device) for side in size)
    pixels = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).float()
    starts = _apply(transforms[:, 0], pixels.expand(len(flow), -1, -1, -1))
    height, width = flow.shape[-2:]
    grid = (2 * starts + 1) / starts.new_tensor([width, height]) - 1
    maps = torch.cat([flow, error], 1)
    sampled = F.grid_sample(maps, grid, padding_mode="border", align_corners=False)
    ends = _apply(transforms[:, 1], starts + sampled[:, :2].permute(0, 2, 3, 1))
    # The error is a length, so it grows with the root of the map's determinant.
    (a, b), (c, d) = transforms[:, 1, :2, :2].permute(1, 2, 0)
    zoom = (a * d - b * c).abs().sqrt()
    return (ends - pixels).permute(0, 3, 1, 2), sampled[:, 2:] * zoom.view(-1, 1, 1, 1)


def _apply(matrices: Tensor, points: Tensor) -> Tensor:
    """Apply B×3×3 affine maps to B×H×W×2 points. A GPU's matrix product may be too coarse."""
    x_column, y_column, offset = matrices[:, None, None, :2].unbind(-1)
    return points[..., :1] * x_column + points[..., 1:] * y_column + offset


class FlowDistillLoss(RobustLoss):
    """The end-point error (EPE) against a teacher's flow, weighted by the teacher's confidence.

    It is summed over all of the student's predictions, as in `RobustLoss`. The logged `EPE` is that
    of the final flow, without weights.

    Args:
        tolerance: A pixel counts half if the teacher expects an error of this many pixels there.
        power: The exponent of the error.
        gamma: The weight of each prediction relative to the next.
        confidence_weight: The weight of the loss on TinyFlow's own confidence.
    """

    def __init__(
        self,
        tolerance: Annotated[float, between(0.01, 1e6)] = 2.0,
        power: Annotated[float, between(0.1, 2)] = 1.0,
        gamma: Annotated[float, between(0, 1)] = 0.8,
        confidence_weight: Annotated[float, at_least(0)] = 0.3,
    ) -> None:
        super().__init__(power, gamma, confidence_weight)
        self.tolerance = tolerance

    def forward(
        self,
        output: Output,
        target: Tensor,
        teacher_error: Tensor | None = None,
        mixtures: Mapping[int, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        weights = None if teacher_error is None else 1 / (1 + teacher_error[:, 0] / self.tolerance)
        loss = super().forward(output, target, weights, mixtures)["Robust"]
        with torch.no_grad():
            epe = end_point_error(final_flow(output, like=target), target, None)
        return {"WeightedEPE": loss, "EPE": epe}
