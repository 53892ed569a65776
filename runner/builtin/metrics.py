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
    def __init__(self, threshold: float) -> None:
        super().__init__()
        self._threshold = threshold

    def _terms(self, prediction: Tensor, target: Tensor) -> Tensor:
        is_binary = prediction.numel() == target.numel()
        classes = prediction > self._threshold if is_binary else prediction.argmax(1)
        return 100 * (self._like(classes, target) == target)


class Accuracy:
    """The percentage of right classes, from B×classes scores or from one value for two classes.

    Single values are probabilities if all of a pass's lie from 0 to 1, and otherwise logits.
    """

    higher_is_better = True

    def __init__(self) -> None:
        self._of_logits, self._of_probabilities = _Right(0), _Right(0.5)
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
