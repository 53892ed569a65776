"""Flow metrics. Unless a class says otherwise, it averages over the valid pixels of all pairs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from runner import Batch, warn
from runner_flow.confidence import expected_error_in, sparsification_curve


@dataclass(frozen=True)
class Pixels:
    """The predicted and true flow at the N pixels of one frame pair that have ground truth.

    Args:
        flow: The prediction, 2×N.
        truths: The ground truth, K×2×N. K is 4 for Spring, and 1 for other datasets.
        error: The N end-point errors, each to the nearest of the K true vectors.
        speeds: The magnitudes of the true vectors, K×N.
        occluded: N booleans that are true at occluded pixels, or None if the dataset has none.
        expected_error: The N errors that the model expects, or None without a confidence.
    """

    flow: Tensor
    truths: Tensor
    error: Tensor
    speeds: Tensor
    occluded: Tensor | None
    expected_error: Tensor | None = None

    @classmethod
    def from_batch(cls, prediction: Tensor, batch: Batch, row: int) -> Self:
        """Collect the pixels that have ground truth from sample `row` of a batch."""
        if (
            prediction.ndim != 4
            or prediction.shape[1] != 2
            or prediction.shape != batch.target.shape
        ):
            shapes = f"{tuple(prediction.shape)} and {tuple(batch.target.shape)}"
            raise ValueError(f"flow and its truth must both be B×2×H×W, not {shapes}")
        extras = {name: tensor[row] for name, tensor in batch.extras.items()}
        truths = extras.get("fine_flow", batch.target[row, None])
        valid = truths.isfinite().flatten(0, 1).all(0) & extras.get("valid", True)
        flow, truths = prediction[row][:, valid], truths[..., valid]
        occluded = extras["occluded"][valid] if "occluded" in extras else None
        expected = expected_error_in(batch.outputs, prediction, strict=False)
        if expected is not None:
            expected = expected[row, 0][valid]
        error = _lengths(flow - truths).amin(0)
        return cls(flow, truths, error, _lengths(truths), occluded, expected)

    @cached_property
    def sparsification(self) -> Tensor | None:
        """The sparsification curves by the expected and by the true error, as two rows."""
        if self.expected_error is None or not len(self.error):
            return None
        rankings = (self.expected_error, self.error)
        return torch.stack([sparsification_curve(self.error, ranking) for ranking in rankings])

    def exceeds(self, threshold: Tensor | float) -> Tensor:
        """Return a boolean mask of the pixels whose end-point error is over `threshold` or NaN."""
        return ~(self.error <= threshold)  # Unlike `>`, this makes NaN an outlier.


def _lengths(vectors: Tensor) -> Tensor:
    return torch.hypot(*vectors.unbind(-2))


class FlowMetric:
    """Base class of flow metrics. A subclass defines `terms`, and the metric is their mean."""

    higher_is_better: bool | None = False

    def __init__(self) -> None:
        self._total, self._count = 0.0, 0

    def terms(self, pixels: Pixels) -> Tensor:
        """Compute this metric's values for one frame pair, from its predicted and true flow.

        The final score is the mean of the values of all pairs. Return one value per pixel to weight
        all pixels equally, or a single value to weight all pairs equally.
        """
        raise NotImplementedError

    def add(self, pixels: Pixels) -> None:
        if len(pixels.error):
            terms = self.terms(pixels)
            self._total += terms.sum().item()
            self._count += terms.numel()

    def update(self, prediction: Tensor, batch: Batch) -> None:
        for row in range(len(batch)):
            self.add(Pixels.from_batch(prediction, batch, row))

    def merge(self, other: Self) -> None:
        self._total += other._total
        self._count += other._count

    def compute(self) -> float | None:
        return self._total / self._count if self._count else None

    def with_weight(self) -> tuple[float, int] | None:
        """Return the score and the number of terms in it, which is its weight in a larger mean."""
        return (self._total / self._count, self._count) if self._count else None


class EPE(FlowMetric):
    """End-point error in pixels, averaged over each pair and then over all pairs."""

    def terms(self, pixels: Pixels) -> Tensor:
        return pixels.error.mean()


class ZeroFlowEPE(EPE):
    """The EPE of predicting no motion: the baseline that a model has to beat."""

    higher_is_better = None

    def terms(self, pixels: Pixels) -> Tensor:
        return pixels.speeds.amin(0).mean()


class Fl(FlowMetric):
    """KITTI's outlier percentage: pixels whose error is over 3 px and over 5 % of the motion."""

    def terms(self, pixels: Pixels) -> Tensor:
        return 100 * pixels.exceeds((0.05 * pixels.speeds.amax(0)).clamp_min(3))


class Within1px(FlowMetric):
    """The fraction of pixels, from 0 to 1, whose error is under 1 px."""

    higher_is_better = True
    _threshold = 1

    def terms(self, pixels: Pixels) -> Tensor:
        return pixels.error < self._threshold


class Within3px(Within1px):
    """The fraction of pixels whose error is under 3 px."""

    _threshold = 3


class Within5px(Within1px):
    """The fraction of pixels whose error is under 5 px."""

    _threshold = 5


class Spring1px(FlowMetric):
    """Spring's outlier percentage: pixels whose error is over 1 px."""

    def terms(self, pixels: Pixels) -> Tensor:
        return 100 * pixels.exceeds(1)


class WAUC(FlowMetric):
    """The weighted area under the curve of inliers up to 5 px, in percent."""

    higher_is_better = True

    def terms(self, pixels: Pixels) -> Tensor:
        # The thresholds are i/20 px for i = 1..100. A pixel is an inlier for the largest n of them,
        # and their weights add up to n(n + 1)/200.
        met = (101 - (20 * pixels.error).ceil()).nan_to_num(0).clamp(0, 100)
        return met * (met + 1) / 101


class SlowEPE(FlowMetric):
    """The EPE of pixels that move by under 10 px."""

    _band = 0

    def terms(self, pixels: Pixels) -> Tensor:
        speed, is_spring = pixels.speeds.mean(0), len(pixels.speeds) > 1
        band = (speed >= 10).int() + (speed >= 40 if is_spring else speed > 40)
        return pixels.error[band == self._band]


class MediumEPE(SlowEPE):
    """The EPE of pixels that move by 10 to 40 px."""

    _band = 1


class FastEPE(SlowEPE):
    """The EPE of pixels that move by over 40 px."""

    _band = 2


class MatchedEPE(FlowMetric):
    """The EPE of pixels that are visible in both frames."""

    _occluded = False

    def terms(self, pixels: Pixels) -> Tensor:
        if pixels.occluded is None:
            return pixels.error[:0]
        return pixels.error[pixels.occluded == self._occluded]


class UnmatchedEPE(MatchedEPE):
    """The EPE of pixels that are occluded in frame 2, or leave it."""

    _occluded = True


class AngularError(FlowMetric):
    """Middlebury's angular error in degrees, averaged over each pair and then over all pairs."""

    def terms(self, pixels: Pixels) -> Tensor:
        predicted, true = (
            F.pad(f, (0, 0, 0, 1), value=1) for f in (pixels.flow[None], pixels.truths)
        )
        cross_norm = torch.linalg.cross(predicted, true, dim=1).square().sum(1).sqrt()
        # Not arccos, which in fp32 cannot tell angles under 0.02 degrees from zero.
        return torch.atan2(cross_norm, (predicted * true).sum(1)).amin(0).mean().rad2deg()


class AUSE(FlowMetric):
    """The area under the sparsification error: how badly the confidence ranks a pair's errors."""

    def update(self, prediction: Tensor, batch: Batch) -> None:
        if expected_error_in(batch.outputs, prediction) is None:
            warn("--metrics AUSE: the model has no confidence of its own; --confidence derives one")
        super().update(prediction, batch)

    def terms(self, pixels: Pixels) -> Tensor:
        if pixels.sparsification is None:
            return pixels.error[:0]
        by_confidence, oracle = pixels.sparsification
        return (by_confidence - oracle).mean()


METRICS: dict[str, type[FlowMetric]] = {
    "EPE": EPE,
    "zero_flow_EPE": ZeroFlowEPE,
    "Fl": Fl,
    "within_1px": Within1px,
    "within_3px": Within3px,
    "within_5px": Within5px,
    "Spring_1px": Spring1px,
    "WAUC": WAUC,
    "EPE_s0_10": SlowEPE,
    "EPE_s10_40": MediumEPE,
    "EPE_s40": FastEPE,
    "EPE_matched": MatchedEPE,
    "EPE_unmatched": UnmatchedEPE,
    "angular_error": AngularError,
    "AUSE": AUSE,
}
