"""Scores for any model whose prediction is one tensor."""

from typing import Self

from torch import Tensor

from runner.console import warn
from runner.errors import UserError


class _Mean:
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

    def _like(self, prediction: Tensor, target: Tensor) -> Tensor:
        """B×1 against B would broadcast to B×B, and give a wrong score in silence."""
        if prediction.squeeze().shape != target.squeeze().shape:
            raise UserError(
                "--metrics: it cannot compare a prediction of "
                f"{tuple(prediction.shape)} with a target of {tuple(target.shape)}"
            )
        return prediction.reshape(target.shape)


class MAE(_Mean):
    """The mean absolute error, over all values."""

    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        return (self._like(prediction, target) - target).abs()


class MSE(_Mean):
    """The mean squared error, over all values."""

    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        return (self._like(prediction, target) - target).square()


class _Right(_Mean):
    def __init__(self, threshold: float, ignored: int | None) -> None:
        super().__init__()
        self._threshold, self._ignored = threshold, ignored

    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        is_binary = prediction.numel() == target.numel()
        classes = prediction > self._threshold if is_binary else prediction.argmax(1)
        is_right = self._like(classes, target) == target
        labels = target.long()  # since an unsigned 156 equals -100
        counts = labels != (-100 if self._ignored is None else self._ignored)
        if not is_binary:
            is_class = (labels >= 0) & (labels < prediction.shape[1])
            if (counts & ~is_class).any():  # the loss must have ignored them, or it would fail
                warn(
                    "accuracy leaves out the targets that are none of the model's "
                    f"{prediction.shape[1]} classes"
                )
            counts &= is_class
        return 100 * is_right[counts]


class Accuracy:
    """The percentage of right classes, from B×classes scores or from one value for two classes.

    Single values are probabilities if all of a pass's lie from 0 to 1, and otherwise logits.
    Targets that the loss ignores do not count.
    """

    higher_is_better = True

    def __init__(self, loss_ignore_index: int | None = None) -> None:
        self._of_logits = _Right(0, loss_ignore_index)
        self._of_probabilities = _Right(0.5, loss_ignore_index)
        self._has_logits = False

    def update(self, prediction: Tensor, target: Tensor) -> None:
        self._of_logits.update(prediction, target)
        self._of_probabilities.update(prediction, target)
        self._has_logits |= bool(((prediction < 0) | (prediction > 1)).any())

    def merge(self, other: Self) -> None:
        self._of_logits.merge(other._of_logits)
        self._of_probabilities.merge(other._of_probabilities)
        self._has_logits |= other._has_logits

    def compute(self) -> float | None:
        return (self._of_logits if self._has_logits else self._of_probabilities).compute()
