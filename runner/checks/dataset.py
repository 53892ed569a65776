"""Trials of a dataset, on a few samples from end to end of it."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from runner.checks.base import Check, Skipped, is_finite
from runner.errors import UserError, describe_fault
from runner.runtime.seeding import seed_cpu
from runner.samples import Sample, stack_by_shape, tensors_in
from runner.task import Task

_SAMPLES = 6


class DatasetChecks:
    """`samples` holds those that were read, once the trials have been made."""

    def __init__(
        self, build: Callable[[], Any], task: Task, phase: str, needs_labels: bool
    ) -> None:
        self._needs_labels = needs_labels
        self._build, self._task, self._phase = build, task, phase
        self._dataset: Any = None
        self.samples: dict[int, Sample] = {}

    def all(self) -> list[Check]:
        return [
            Check("builds", self._builds, is_basic=True),
            Check("samples", self._read_some, is_basic=True),
            Check("values", self._values),
            *(
                Check(title, partial(self._try, attempt))
                for title, attempt in self._task.dataset_trials().items()
            ),
            Check("batches", self._batches, "A sample may hold tensors, arrays, numbers and text."),
            Check("repeatable", self._repeatable),
            Check(
                "workers",
                self._pickles,
                "On macOS and Windows a worker gets a pickled copy: open files in __getitem__, "
                "and keep no lambda. Until then use --number_workers 0.",
            ),
        ]

    def _builds(self) -> str:
        self._dataset = self._build()
        return f"{len(self._dataset):,} samples"

    def _read_some(self) -> str:
        indices = np.linspace(0, len(self._dataset) - 1, _SAMPLES).round().astype(int).tolist()
        self.samples = {index: self._read(index) for index in indices}
        return ", ".join(f"{name} {shape}" for name, shape in self.samples[0].shapes().items())

    def _values(self) -> None:
        for index, sample in self.samples.items():
            if not is_finite((sample.inputs, sample.target)):
                raise UserError(f"sample {index} holds NaN or infinity; fill it in or leave it out")
            if sample.target is None and self._needs_labels:
                raise UserError(
                    f"sample {index} has no ground truth, which {self._phase} needs. If the data "
                    "is only for inference, check it as --inference_dataset; if it is for a "
                    "loss that needs no labels, name that with --loss"
                )
        self._task.review_samples(list(self.samples.values()))

    def _try(self, attempt: Callable[[Any], str | None]) -> str | None:
        said = attempt(self._dataset)
        if said is None:
            raise Skipped("there is nothing to judge by")
        return said

    def _batches(self) -> str:
        mixed = len(stack_by_shape(list(self.samples.items()))) > 1
        return "the samples differ in shape, so a step runs them in parts" * mixed

    def _repeatable(self) -> None:
        for index, sample in self.samples.items():
            if _contents(sample) != _contents(self._read(index)):
                raise UserError(
                    f"sample {index} differs when it is read again under the same seed, so a "
                    "resumed run would not be exact. Draw from random, numpy.random or torch, "
                    "which are seeded for each sample, and not from a generator of your own"
                )

    def _pickles(self) -> None:
        pickle.loads(pickle.dumps(self._dataset))

    def _read(self, index: int) -> Sample:
        seed_cpu(index)
        try:
            return self._task.prepare(self._dataset[index], self._phase)
        except UserError as error:
            flag = f"--{error.parameter}: " if error.parameter else ""
            raise UserError(f"sample {index}: {flag}{error}") from None
        except Exception as error:
            advice = ". Does __len__ count too many?" * (
                index > 0 and isinstance(error, IndexError)
            )
            raise UserError(f"sample {index}: {describe_fault(error)}{advice}") from None


def _contents(sample: Sample) -> list[bytes]:
    """As bytes, in which one NaN equals another."""
    return [tensor.detach().double().numpy().tobytes() for tensor in tensors_in(vars(sample))]


_MOST_CHECKED = 20_000


def check_readable(dataset: Any) -> str:
    """For `Task.dataset_trials`: all damaged items at once, where a run stops at the first."""
    count, faults = min(len(dataset), _MOST_CHECKED), []
    for index in range(count):
        try:
            dataset[index]
        except UserError as error:
            faults.append(str(error))
    if faults:
        raise UserError(f"{len(faults):,} of {count:,} cannot be read. {'. '.join(faults[:20])}")
    return f"{'all' if count == len(dataset) else 'the first'} {count:,} can be read"
