"""The `Check` class, and the helpers that the model, loss and dataset checks share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from runner.errors import UserError, describe_exception
from runner.runtime.seeding import seed_everything
from runner.samples import Batch, Sample, stack_by_shape, tensors_in

#: Relative to an output's largest value. Rounding differences are far smaller.
_TOLERANCE = 1e-3
EPSILON_ADVICE = "add a small constant under any root, logarithm or divisor"
#: Up to three samples of each input size, by the name of the size.
SamplesBySize = Mapping[str, Sequence[Sample]]


class Skipped(Exception):
    """Raised by a check that does not apply."""


@dataclass(frozen=True)
class Check:
    """One check of `runner check`. `function` raises to fail, and may return a short summary."""

    title: str
    function: Callable[[], str | None]
    advice: str = ""  # shown after any exception except a UserError, which has its own advice
    is_fatal: bool = False  # if it fails, the later checks are pointless

    def run(self) -> tuple[Literal["ok", "FAILED", "skipped"], str]:
        """Return the outcome, and the text to show with it."""
        seed_everything(0)
        try:
            return "ok", self.function() or ""
        except Skipped as reason:
            return "skipped", str(reason)
        except UserError as error:
            return "FAILED", str(error)
        except Exception as error:
            return "FAILED", f"{describe_exception(error)}. {self.advice}".strip()


def stack(*samples: Sample) -> Batch:
    first, *others = stack_by_shape(list(enumerate(samples)))
    if others:
        raise Skipped("the samples differ in shape, so they never share a batch")
    return first


def other_sizes(samples: SamplesBySize) -> list[str]:
    """Return the names of all sample sizes but the first, or skip the check if there are none."""
    if len(samples) < 2:
        raise Skipped("the task has no samples of other sizes")
    return list(samples)[1:]


def floats_in(value: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]


def is_finite(value: Any) -> bool:
    return all(tensor.isfinite().all() for tensor in floats_in(value))


def are_close(first: Any, second: Any) -> bool:
    ones, others = tensors_in(first), tensors_in(second)
    return [t.shape for t in ones] == [t.shape for t in others] and all(
        (one.double() - other.double()).abs().max() <= _TOLERANCE * one.double().abs().max()
        for one, other in zip(ones, others, strict=True)
        if one.numel()
    )


@torch.no_grad()
def randomize_zeros(model: torch.nn.Module) -> torch.nn.Module:
    """Fill all-zero parameters with noise, since a zero last layer would hide earlier errors."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.any():
            parameter.normal_(std=0.01)
    return model
