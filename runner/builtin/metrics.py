"""Scores for any model whose prediction is one tensor."""

from typing import Self

from torch import Tensor

from runner.errors import UserError


class _Mean:
    higher_is_better = False

    def __init__(self) -> None:
        self._total, self._count = 0.0, 0

    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError

    def update(self, prediction: Tensor, target: Tensor) -> None:
        if not (isinstance(prediction, Tensor) and isinstance(target, Tensor)):
            raise UserError(f"--metrics: {type(self).__name__} compares one tensor with another")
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
                f"--metrics: {type(self).__name__} cannot compare a prediction of "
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


class Accuracy(_Mean):
    """The percentage of right classes, from B×classes scores or from a single logit each."""

    higher_is_better = True

    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        is_logit = prediction.numel() == target.numel()
        classes = prediction > 0 if is_logit else prediction.argmax(1)
        return 100 * (self._like(classes, target) == target)
