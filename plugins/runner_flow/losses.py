"""Supervised flow losses.

Each returns a dict: the loss first, then the end-point error `EPE` for logging, which is averaged
over the valid pixels of each image.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner import UserError, at_least, between, warn
from runner_flow.mixture import SUBPIXEL_SCALE, negative_log_likelihood
from runner_flow.ops import length
from runner_flow.predictions import Predictions, as_predictions, final_flow

Output = Tensor | Sequence[Tensor]
#: In pixels. It smooths `RobustLoss` near zero error, where the gradient would be unbounded.
_EPSILON = 0.1


def _absolute(error: Tensor) -> Tensor:
    return error.abs().mean(1, keepdim=True)


_NORMS: dict[str, Callable[[Tensor], Tensor]] = {"L1": _absolute, "L2": length}


def _mean_error(norm: str, flow: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
    """Return the flow's L1 or L2 error, as a weighted mean per image and then a batch mean.

    An image whose weights are all zero counts as an error of 0.
    """
    errors = _NORMS[norm](flow - target)
    if weight is None:
        return errors.mean()
    totals = weight.sum((1, 2, 3)).clamp_min(1e-12)
    return ((errors * weight).sum((1, 2, 3)) / totals).mean()


def end_point_error(flow: Tensor, target: Tensor, valid: Tensor | None) -> Tensor:
    """Return the mean end-point error (EPE) for logging, without gradients.

    Images with no valid pixel are skipped. If no image is left, the result is NaN.
    """
    weight = _pixel_weights(valid, target)
    fraction_scored = weight.flatten(1).any(1).float().mean()
    error = _mean_error("L2", flow.detach(), target, None if valid is None else weight)
    return error / fraction_scored


def _final_flow_loss(
    label: str, norm: str, output: Output, target: Tensor, valid: Tensor | None
) -> dict[str, Tensor]:
    flow = final_flow(output, like=target)
    weight = None if valid is None else valid[:, None].float()
    loss = _mean_error(norm, flow, target, weight)
    return {label: loss, "EPE": end_point_error(flow, target, valid)}


class L1Loss(nn.Module):
    """The mean absolute error of the final flow, over pixels and both components."""

    def forward(
        self, output: Output, target: Tensor, valid: Tensor | None = None
    ) -> dict[str, Tensor]:
        return _final_flow_loss("L1", "L1", output, target, valid)


class L2Loss(nn.Module):
    """The mean end-point error (EPE) of the final flow."""

    def forward(
        self, output: Output, target: Tensor, valid: Tensor | None = None
    ) -> dict[str, Tensor]:
        return _final_flow_loss("L2", "L2", output, target, valid)


class MultiScale(nn.Module):
    """FlowNet's loss: a weighted sum of the errors of a model's predictions, fine to coarse.

    Args:
        startScale: The first prediction is compared with the target averaged over squares of
            this many pixels; each later one over squares twice as wide.
        numScales: How many predictions are used.
        l_weight: The first prediction's weight; each later one has half as much.
        norm: The norm of the error at each scale.
    """

    reads_all_predictions = True

    def __init__(
        self,
        startScale: Annotated[int, between(1, 1024)] = 4,
        numScales: Annotated[int, at_least(1)] = 5,
        l_weight: Annotated[float, at_least(0)] = 0.32,
        norm: Literal["L1", "L2"] = "L1",
    ) -> None:
        super().__init__()
        self.start_scale = startScale
        self.scales = numScales
        self.first_weight = l_weight
        self.norm = norm

    def forward(
        self, output: Output, target: Tensor, valid: Tensor | None = None
    ) -> dict[str, Tensor]:
        label = f"MultiScale-{self.norm}"
        if isinstance(output, Tensor):
            if self.training:
                warn(
                    f"this model returns a single flow, so MultiScale is a plain {self.norm} loss: "
                    "--loss_startScale, --loss_numScales and --loss_l_weight have no effect"
                )
            return _final_flow_loss(label, self.norm, output, target, valid)

        predictions = Predictions.from_output(output)
        if len(predictions) < self.scales:
            warn(f"--loss_numScales {self.scales}: the model makes only {len(predictions)} scales")
        weight = _pixel_weights(valid, target)
        with torch.no_grad():
            epe = end_point_error(final_flow(predictions, like=target), target, valid)

        weighted = predictions.padding.add_zeros(torch.cat([target * weight, weight], dim=1))
        total = target.new_zeros(())
        for level, flow in enumerate(predictions[: self.scales]):
            pooled = F.avg_pool2d(weighted, self.start_scale * 2**level, ceil_mode=True)
            fraction_valid = pooled[:, 2:]
            truth = pooled[:, :2] / fraction_valid.clamp_min(1e-12) / predictions.units[level]
            error = _mean_error(self.norm, _resize_like(flow, like=truth), truth, fraction_valid)
            total = total + self.first_weight / 2**level * error
        return {label: total, "EPE": epe}


class SequenceLoss(nn.Module):
    """RAFT's loss: the L1 errors of all iterations, with more weight on the later ones.

    As in the paper, invalid pixels count as zero error, so sparse ground truth gives a smaller
    loss.

    Args:
        gamma: The weight of each iteration relative to the next.
        max_flow: Pixels whose true flow is this long or longer are left out.
    """

    reads_all_predictions = True

    def __init__(
        self,
        gamma: Annotated[float, between(0, 1)] = 0.8,
        max_flow: Annotated[float, at_least(0)] = 400.0,
    ) -> None:
        super().__init__()
        self.gamma, self.max_flow = gamma, max_flow

    def forward(
        self, output: Output, target: Tensor, valid: Tensor | None = None
    ) -> dict[str, Tensor]:
        predictions = as_predictions(output)
        flows = [predictions.at_full_size(n, *target.shape[-2:]) for n in range(len(predictions))]
        weight = _pixel_weights(valid, target)
        counted = weight * (length(target) < self.max_flow)
        terms = [self.gamma**n * (counted * (f - target).abs()).mean() for n, f in enumerate(flows)]
        epe = end_point_error(flows[0], target, valid)
        return {"Sequence": torch.stack(terms).sum(), "EPE": epe}


class LaplaceMixtureLoss(nn.Module):
    """SEA-RAFT's loss: the negative log-likelihood of the errors, under the model's own mixture.

    It teaches a model its flow and its confidence together. The model needs an output `mixture`,
    with one map for each flow. MEMFOF's `past_flow` is scored too, where the data has its truth.

    Args:
        gamma: The weight of each prediction relative to the next.
        max_flow: Pixels whose true flow is this long or longer are left out.
    """

    reads_all_predictions = True

    def __init__(
        self,
        gamma: Annotated[float, between(0, 1)] = 0.85,
        max_flow: Annotated[float, at_least(0)] = 400.0,
    ) -> None:
        super().__init__()
        self.gamma, self.max_flow = gamma, max_flow

    def forward(
        self,
        output: Output,
        target: Tensor,
        valid: Tensor | None = None,
        mixture: Output | None = None,
        past_flow: Output | None = None,
        past_mixture: Output | None = None,
        past_target: Tensor | None = None,
        past_valid: Tensor | None = None,
    ) -> dict[str, Tensor]:
        predictions = as_predictions(output)
        flows = [predictions.at_full_size(n, *target.shape[-2:]) for n in range(len(predictions))]
        mixtures = _as_list(mixture, predictions.were_reversed)
        total, count = self._summed_cost(flows, mixtures, target, _pixel_weights(valid, target))
        if past_flow is not None and past_target is not None:
            known = _pixel_weights(past_valid, past_target)
            flows_back = _as_list(past_flow, predictions.were_reversed)
            mixtures = _as_list(past_mixture, predictions.were_reversed)
            past_total, past_count = self._summed_cost(flows_back, mixtures, past_target, known)
            total, count = total + past_total, count + past_count
        epe = end_point_error(flows[0], target, valid)
        return {"LaplaceMixture": total / count.clamp_min(1), "EPE": epe}

    def _summed_cost(
        self, flows: list[Tensor], mixtures: list[Tensor], target: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the cost summed over predictions and pixels, and the number of those pixels."""
        full = (len(target), 4, *target.shape[2:])
        if len(mixtures) != len(flows) or any(mixture.shape != full for mixture in mixtures):
            raise UserError(
                "--loss LaplaceMixtureLoss: the model must return a B×4×H×W `mixture` for each of "
                "its flows, as SEARAFT and MEMFOF do; SequenceLoss does without"
            )
        counted = weight * (length(target) < self.max_flow)
        terms = [
            self.gamma**n * (counted * negative_log_likelihood(flow - target, mixture)).sum() / 2
            for n, (flow, mixture) in enumerate(zip(flows, mixtures, strict=True))
        ]
        return torch.stack(terms).sum(), counted.sum()


def _as_list(output: Output | None, is_final_last: bool) -> list[Tensor]:
    """List one of a model's other outputs, which may have several predictions, the final first."""
    maps = [output] if isinstance(output, Tensor) else list(output or ())
    return maps[::-1] if is_final_last else maps


class RobustLoss(nn.Module):
    """A robust loss: the end-point error to a power, summed over all of a model's predictions.

    Each prediction is scored at its own resolution, against a nearest-neighbour resized target.
    Averaging the target would mix the motions of two objects where they meet.

    It also teaches TinyFlow its confidence, by the likelihood of the errors under its `mixtures`.

    Args:
        power: The exponent. Below 1, large errors, which often cannot be avoided, matter less.
        gamma: The weight of each prediction relative to the next.
        confidence_weight: The weight of each mixture's negative log-likelihood.
    """

    reads_all_predictions = True

    def __init__(
        self,
        power: Annotated[float, between(0.1, 2)] = 0.7,
        gamma: Annotated[float, between(0, 1)] = 0.8,
        confidence_weight: Annotated[float, at_least(0)] = 0.3,
    ) -> None:
        super().__init__()
        self.power, self.gamma, self.confidence_weight = power, gamma, confidence_weight

    def forward(
        self,
        output: Output,
        target: Tensor,
        valid: Tensor | None = None,
        mixtures: Mapping[int, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        predictions = as_predictions(output)
        weight = _pixel_weights(valid, target)
        with torch.no_grad():
            epe = end_point_error(final_flow(predictions, like=target), target, valid)
        padded = predictions.padding.add_zeros(torch.cat([target, weight], dim=1))
        terms = []
        # Consecutive predictions of one size share a resized target.
        sizes = [flow.shape[-2:] for flow in predictions]
        for size, group in groupby(range(len(sizes)), key=sizes.__getitem__):
            truth, known = F.interpolate(padded, size, mode="nearest-exact").split([2, 1], dim=1)
            indices = list(group)
            flows = [predictions[n] * predictions.units[n] for n in indices]
            squares = (torch.stack(flows) - truth).square().sum(2, keepdim=True)
            errors = (squares + _EPSILON**2) ** (self.power / 2) - _EPSILON**self.power
            means = (errors * known).mean((1, 2, 3, 4)) / known.mean().clamp_min(1e-12)
            terms += [self.gamma**n * mean for n, mean in zip(indices, means, strict=True)]
        for n, mixture in (mixtures or {}).items():
            # The flow is detached, or it would be let off wherever the model is doubtful.
            flow = predictions[n].detach() * predictions.units[n]
            terms.append(self.confidence_weight * _mixture_cost(mixture, flow, padded))
        return {"Robust": torch.stack(terms).sum(), "EPE": epe}


def _mixture_cost(mixture: Tensor, flow: Tensor, truth_and_weight: Tensor) -> Tensor:
    """Return the mean negative log-likelihood of a flow's errors, at the mixture's resolution."""
    flow, resized = (
        F.interpolate(each, mixture.shape[-2:], mode="nearest-exact")
        for each in (flow, truth_and_weight)
    )
    truth, known = resized.split([2, 1], dim=1)
    costs = negative_log_likelihood(flow - truth, mixture, SUBPIXEL_SCALE)
    return (costs * known).mean() / known.mean().clamp_min(1e-12)


def _pixel_weights(valid: Tensor | None, target: Tensor) -> Tensor:
    return torch.ones_like(target[:, :1]) if valid is None else valid[:, None].float()


def _resize_like(flow: Tensor, like: Tensor) -> Tensor:
    size = (like.shape[-2], like.shape[-1])
    if flow.shape[-1] >= size[1]:
        return F.adaptive_avg_pool2d(flow, size) if flow.shape[-2:] != size else flow
    return F.interpolate(flow, size, mode="bilinear", align_corners=False)
