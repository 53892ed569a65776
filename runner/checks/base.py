"""What all trials share: how one ends, and how outputs are compared."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from runner.errors import UserError, describe_fault
from runner.runtime.seeding import seed_everything
from runner.samples import Batch, Sample, stack_by_shape, tensors_in

#: Of an output's largest value. Sums in another order differ by far less.
_TOLERANCE = 1e-3


class Skipped(Exception):
    """The trial cannot be made here."""


@dataclass(frozen=True)
class Check:
    """A trial fails by raising `UserError`, and may return a few words on what it saw.

    Args:
        advice: Follows any other exception, which says what went wrong but not how to mend it.
        is_basic: Whether the later trials are pointless once it has failed.
    """

    title: str
    attempt: Callable[[], str | None]
    advice: str = ""
    is_basic: bool = False


@dataclass(frozen=True)
class Verdict:
    title: str
    outcome: Literal["ok", "FAILED", "skipped"]
    text: str


def verdicts(checks: Sequence[Check]) -> Iterator[Verdict]:
    for check in checks:
        verdict = _judge(check)
        yield verdict
        if check.is_basic and verdict.outcome == "FAILED":
            return


def _judge(check: Check) -> Verdict:
    seed_everything(0)
    try:
        return Verdict(check.title, "ok", check.attempt() or "")
    except Skipped as reason:
        return Verdict(check.title, "skipped", str(reason))
    except UserError as error:
        return Verdict(check.title, "FAILED", str(error))
    except Exception as error:
        return Verdict(check.title, "FAILED", f"{describe_fault(error)}. {check.advice}".strip())


def stacked(*samples: Sample) -> Batch:
    first, *others = stack_by_shape(list(enumerate(samples)))
    if others:
        raise Skipped("the samples differ in shape, so they never share a batch")
    return first


def other_sizes(samples: Mapping[str, Sequence[Sample]]) -> list[str]:
    """All but the first, on which the other trials are made."""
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


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)
