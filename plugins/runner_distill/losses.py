"""The classic distillation loss, and checks of the losses that users name."""

from typing import Annotated, Any

import torch.nn.functional as F
from torch import Tensor, nn

from runner import UserError, between, split_outputs

_OUTPUT_NAMES = ("logits", "flow", "out", "output", "prediction", "pred")


class SoftTargetLoss(nn.Module):
    """The KL divergence from a teacher's softened class probabilities (Hinton et al., 2015).

    Both arguments are logits. The loss is multiplied by the temperature's square, so that the size
    of its gradient hardly depends on the temperature.

    Args:
        temperature: Both models' logits are divided by it. Higher values stress the unlikely
            classes.
        dim: The dimension of the classes: 1 for B×C×H×W, or -1 for B×tokens×C.
    """

    def __init__(
        self, temperature: Annotated[float, between(0.01, 1000)] = 4.0, dim: int = 1
    ) -> None:
        super().__init__()
        self.temperature, self.dim = temperature, dim

    def forward(self, output: Any, target: Tensor) -> Tensor:
        logits = split_outputs(output, _OUTPUT_NAMES).main
        if logits.shape != target.shape:
            raise UserError(
                f"the student's logits are {tuple(logits.shape)}, but the teacher's are "
                f"{tuple(target.shape)}"
            )
        if not -logits.ndim < self.dim < logits.ndim or logits.shape[self.dim] < 2:
            raise UserError(
                f"SoftTargetLoss: logits of {tuple(logits.shape)} have no classes in dimension "
                f"{self.dim}; set --distill_loss_dim, or use --distill_loss MSELoss"
            )
        student = (logits / self.temperature).log_softmax(self.dim)
        teacher = (target / self.temperature).softmax(self.dim)
        divergence = F.kl_div(student, teacher, reduction="none").sum(self.dim)
        return self.temperature**2 * divergence.mean()


def check_comparable(loss: Any) -> None:
    """Refuse torch's losses whose target is of another kind than their input.

    They would take the teacher's logits for probabilities, without an error.
    """
    is_plain_kl = isinstance(loss, nn.KLDivLoss) and not loss.log_target
    if is_plain_kl or isinstance(loss, nn.CrossEntropyLoss | nn.BCEWithLogitsLoss | nn.NLLLoss):
        raise UserError(
            f"{type(loss).__name__} wants probabilities or labels, and would get the teacher's raw "
            "output; use SoftTargetLoss or MSELoss",
            parameter="distill_loss",
        )


def check_shapes(loss: Any, prediction: Any, target: Tensor) -> None:
    """Refuse outputs of different shapes for one of torch's losses, which would broadcast them."""
    if type(loss).__module__.startswith("torch.nn."):
        student = split_outputs(prediction, _OUTPUT_NAMES).main
        if isinstance(student, Tensor) and student.squeeze().shape != target.squeeze().shape:
            raise UserError(
                f"the student's output is {tuple(student.shape)}, but the teacher's is "
                f"{tuple(target.shape)}"
            )
