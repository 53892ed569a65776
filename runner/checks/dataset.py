"""Checks of a dataset, on a few evenly spaced samples."""

import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from runner.checks.base import Check, Skipped, is_finite
from runner.config.config import Config
from runner.config.slots import Slot
from runner.data.collate import make_collator
from runner.data.datasets import build_dataset, needs_labels
from runner.data.streams import first_items, is_stream, plan_split
from runner.errors import UserError, describe_exception, pluralize
from runner.runtime.devices import Devices
from runner.runtime.distributed import World
from runner.runtime.seeding import seed_cpu
from runner.samples import Sample, stack_by_shape, tensors_in
from runner.task import Task

_NUM_SAMPLES = 6
_MAX_READ = 20_000


class DatasetChecks:
    """Yields the checks of one dataset. After they have run, `samples` holds what they read."""

    def __init__(self, config: Config, task: Task, slot: Slot) -> None:
        self._config, self._task, self._slot, self._phase = config, task, slot, slot.phase
        self.samples: dict[int, Sample] = {}

    def __iter__(self) -> Iterator[Check]:
        yield Check("builds", self._builds, is_fatal=True)
        yield Check("samples", self._read_samples, is_fatal=True)
        yield Check("values", self._values)
        for title, function in self._task.dataset_trials().items():
            yield Check(title, partial(self._run_task_check, function))
        yield Check("batches", self._stacks, "A sample may hold tensors, arrays, numbers and text.")
        yield Check("repeatable", self._repeatable)
        advice = (
            "On macOS and Windows a worker gets a pickled copy: open files in __getitem__, and "
            "keep no lambda. Until then use --number_workers 0."
        )
        yield Check("workers", self._pickles, advice)

    def _builds(self) -> str:
        self._whole = self._dataset = build_dataset(self._config, self._task, self._slot, Devices())
        self._task.learn_input_facts({self._slot.name: self._whole}, {}, False)
        self._collator = make_collator(self._config, self._task, self._slot.name, self._whole)
        if not is_stream(self._whole):
            return pluralize(len(self._dataset), "sample")
        self._dataset = first_items(self._whole, _NUM_SAMPLES)
        return f"a stream, of which the first {len(self._dataset)} samples are checked"

    def _read_samples(self) -> str:
        indices = np.linspace(0, len(self._dataset) - 1, _NUM_SAMPLES).round().astype(int).tolist()
        self.samples = {index: self._read(index) for index in indices}
        return ", ".join(f"{name} {shape}" for name, shape in self.samples[0].shapes().items())

    def _values(self) -> None:
        for index, sample in self.samples.items():
            if not is_finite((sample.inputs, sample.target)):
                raise UserError(f"sample {index} holds NaN or infinity; fill it in or leave it out")
            if sample.target is None and needs_labels(self._config, self._slot):
                raise UserError(
                    f"sample {index} has no ground truth, which {self._phase} needs. If the data "
                    "is only for inference, check it as --inference_dataset; if it is for a "
                    "loss that needs no labels, name that with --loss"
                )
        self._task.review_samples(list(self.samples.values()))

    def _run_task_check(self, function: Callable[[Any], str | None]) -> str:
        if (text := function(self._dataset)) is None:
            raise Skipped("there is nothing to judge by")
        return text

    def _stacks(self) -> str | None:
        if self._collator.collate_fn:
            self._collator.collate([(index, self._dataset[index]) for index in self.samples])
            return "by its collate_fn"
        is_mixed = len(stack_by_shape(list(self.samples.items()))) > 1
        return "the samples differ in shape, so a step runs them in parts" if is_mixed else None

    def _repeatable(self) -> None:
        if is_stream(self._whole) and not plan_split(self._whole, 1, World()).is_repeatable:
            raise UserError(
                "its order differs each time that it is read, so a resumed run would not be exact. "
                "Give its shuffle a seed"
            )
        for index, sample in self.samples.items():
            if _to_bytes(sample) != _to_bytes(self._read(index)):  # as bytes, NaN equals NaN
                raise UserError(
                    f"sample {index} differs when it is read again under the same seed, so a "
                    "resumed run would not be exact. Draw from random, numpy.random or torch, "
                    "which are seeded for each sample, and not from a generator of your own"
                )

    def _pickles(self) -> None:
        pickle.loads(pickle.dumps(self._whole))

    def _read(self, index: int) -> Sample:
        seed_cpu(index)
        try:
            return self._collator.sample(self._dataset[index])
        except UserError as error:
            cause = f"--{error.parameter}: {error}" if error.parameter else str(error)
        except Exception as error:
            cause = describe_exception(error)
            if index > 0 and isinstance(error, IndexError):
                cause += ". Does __len__ count too many?"
        raise UserError(f"sample {index}: {cause}")


def _to_bytes(sample: Sample) -> list[bytes]:
    return [tensor.detach().double().numpy().tobytes() for tensor in tensors_in(vars(sample))]


def check_readable(dataset: Any) -> str:
    """A check for `Task.dataset_trials`: read up to 20,000 items, and report all that fail."""
    count, errors = min(len(dataset), _MAX_READ), []
    for index in range(count):
        try:
            dataset[index]
        except UserError as error:
            errors.append(str(error))
    if errors:
        raise UserError(f"{len(errors):,} of {count:,} cannot be read. {'. '.join(errors[:20])}")
    return f"{'all' if count == len(dataset) else 'the first'} {count:,} can be read"
