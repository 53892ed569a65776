"""The batch sampler: which samples make up each step, and which process takes them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from runner.config.options import Options
from runner.data.streams import is_stream, size_of
from runner.errors import UserError
from runner.runtime.devices import Devices
from runner.runtime.distributed import World
from runner.samples import Phase

#: The length that stands in for that of a stream that does not know its own.
_ENDLESS = 10**18


class StepIndices(list[tuple[int, int]]):
    """One process's samples for one step, as (index, seed) pairs. The seed drives augmentation."""

    step_seed = 0


@dataclass(frozen=True)
class BatchSampler:
    """Splits a dataset into steps, and each step among the processes.

    Args:
        size: The dataset's length.
        samples: How many samples one epoch takes.
        per_step: Samples in one step, over all processes and accumulated batches.
        per_call: The maximum that this process gives the model at once.
        is_stream: Whether the dataset is a stream. Its counts are then only estimates.
        is_limited: Whether a flag such as --train_n_batches sets the number of steps.
    """

    trains: bool
    size: int
    samples: int
    per_step: int
    per_call: int
    world: World
    is_stream: bool = False
    is_limited: bool = False

    @classmethod
    def for_dataset(
        cls, dataset: Any, phase: Phase, options: Options, devices: Devices
    ) -> "BatchSampler":
        if not is_stream(dataset):
            return cls.of(len(dataset), phase, options, devices)
        endless = replace(cls.of(_ENDLESS, phase, options, devices), is_stream=True)
        size = devices.world.all_reduce_max(size_of(dataset))
        if endless.samples < _ENDLESS:
            return replace(endless, is_limited=True)
        if not size:
            return endless
        # Training keeps a stream's short last batch.
        samples = size + -size % endless.per_step if endless.trains else size
        return replace(endless, size=size, samples=samples)

    @classmethod
    def of(cls, size: int, phase: Phase, options: Options, devices: Devices) -> "BatchSampler":
        per_device, calls, limit = {
            Phase.TRAINING: (options.batch_size, options.accumulate, options.train_n_batches),
            Phase.VALIDATION: (options.batch_size, 1, options.validation_n_batches),
            Phase.INFERENCE: (options.inference_batch_size, 1, options.inference_n_batches),
        }[phase]
        trains, world = phase == Phase.TRAINING, devices.world
        if trains and size < world.size:
            raise UserError(f"--training_dataset: {world.size} processes need as many samples")
        per_call = per_device * devices.count
        per_step = min(per_call * calls * world.size, size)
        samples = size if limit == -1 else min(size, limit * per_step)
        return cls(trains, size, samples, per_step, per_call, world)

    @property
    def knows_length(self) -> bool:
        return self.samples < _ENDLESS

    @property
    def own_samples(self) -> int:
        return len(range(self.world.rank, self.samples, self.world.size))

    def own_length(self) -> tuple[int, int]:
        """Return this process's samples and steps in an epoch, or zeros if those are unknown."""
        return (self.own_samples, self.steps()) if self.knows_length else (0, 0)

    def steps(self, skip: int = 0) -> int:
        """Count an epoch's steps after `skip` samples. Training drops a short last batch."""
        if self.trains:
            return max(self.samples - skip, 0) // self.per_step
        return math.ceil(self.own_samples / self.per_call)

    def epoch(
        self, seed: int, epoch: int, skip: int, weights: np.ndarray | None = None
    ) -> Iterator[StepIndices]:
        """Yield each step's samples. Order and seeds do not depend on batch or world size."""
        generator = np.random.default_rng([seed, epoch])
        order = generator.permutation(self.size) if self.trains else np.arange(self.size)
        if weights is not None:
            order = generator.choice(self.size, self.size, p=weights / weights.sum())
        seeds = generator.integers(2**63, size=self.samples)
        # Each process takes every n-th sample. None is repeated to make the shards equal.
        stride = self.per_step if self.trains else self.per_call * self.world.size
        for step in range(self.steps(skip)):
            start = skip + step * stride
            own = slice(start + self.world.rank, min(start + stride, self.samples), self.world.size)
            indices = StepIndices(zip(order[own].tolist(), seeds[own].tolist(), strict=True))
            indices.step_seed = int(seeds[start])
            yield indices
