"""Accuracy, MAE and MSE, for any model whose prediction is one tensor."""

from typing import Self

from torch import Tensor

from runner.console import warn
from runner.errors import UserError


class _Mean:
    """A metric that averages the values of `_terms` over all batches."""

    higher_is_better = False

    def __init__(self) -> None:
        self._total, self._count = 0.0, 0

    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError

    def update(self, prediction: Tensor, target: Tensor) -> None:
        if not (isinstance(prediction, Tensor) and isinstance(target, Tensor)):
            raise UserError("--metrics: accuracy, MAE and MSE compare one tensor with another")
        terms = self._terms(prediction, target)
        self._total += terms.cpu().double().sum().item()
        self._count += terms.numel()

    def merge(self, other: Self) -> None:
        self._total += other._total
        self._count += other._count

    def compute(self) -> float | None:
        return self._total / self._count if self._count else None


def _reshape_like(prediction: Tensor, target: Tensor) -> Tensor:
    """Reshape `prediction` to the target's shape, or raise. B×1 and B must not broadcast to B×B."""
    if prediction.squeeze().shape != target.squeeze().shape:
        raise UserError(
            "--metrics: it cannot compare a prediction of "
            f"{tuple(prediction.shape)} with a target of {tuple(target.shape)}"
        )
    return prediction.reshape(target.shape)


class MAE(_Mean):
    """The mean absolute error, over all values."""

    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        return (_reshape_like(prediction, target) - target).abs()


class MSE(_Mean):
    """The mean squared error, over all values."""

    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        return (_reshape_like(prediction, target) - target).square()


class Accuracy(_Mean):
    """Classification accuracy in percent, from B×classes scores or one value for two classes.

    Single values count as probabilities if all in a pass are from 0 to 1, and otherwise as logits.
    Targets that the loss ignores do not count.
    """

    higher_is_better = True

    def __init__(self, loss_ignore_index: int | None = None) -> None:
        super().__init__()
        self._ignore_index = -100 if loss_ignore_index is None else loss_ignore_index
        self._total_as_logits, self._has_logits = 0, False

    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        labels = target.long()  # as uint8, 156 would equal -100
        counted = labels != self._ignore_index
        if prediction.numel() == target.numel():
            values = _reshape_like(prediction, target)
            as_probabilities, as_logits = values > 0.5, values > 0
        else:
            as_probabilities = as_logits = _reshape_like(prediction.argmax(1), target)
            classes = prediction.shape[1]
            is_class = (labels >= 0) & (labels < classes)
            if (counted & ~is_class).any():  # the loss must have ignored them, or it would fail
                warn(f"accuracy leaves out targets that are none of the model's {classes} classes")
            counted &= is_class
        self._has_logits |= bool(((prediction < 0) | (prediction > 1)).any())
        self._total_as_logits += 100 * int((as_logits == target)[counted].sum())
        return 100 * (as_probabilities == target)[counted]

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._total_as_logits += other._total_as_logits
        self._has_logits |= other._has_logits

    def compute(self) -> float | None:
        total = self._total_as_logits if self._has_logits else self._total
        return total / self._count if self._count else None
