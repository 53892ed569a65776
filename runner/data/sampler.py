"""Which samples make up each batch, and which process takes them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from runner.config.options import Options
from runner.errors import UserError
from runner.runtime.devices import Devices
from runner.runtime.distributed import World


class StepIndices(list[tuple[int, int]]):
    """One process's samples for one step: each one's index, and the seed of its random choices."""

    step_seed = 0


@dataclass(frozen=True)
class BatchSampler:
    """How one phase goes through its dataset.

    Args:
        size: The dataset's length.
        samples: How many of them one pass takes.
        per_step: Samples in one step, over all processes and accumulated batches.
        per_call: The most that this process gives the model at once.
    """

    trains: bool
    size: int
    samples: int
    per_step: int
    per_call: int
    world: World

    @classmethod
    def of(cls, size: int, phase: str, options: Options, devices: Devices) -> "BatchSampler":
        per_device, calls, limit = {
            "training": (options.batch_size, options.accumulate, options.train_n_batches),
            "validation": (options.batch_size, 1, options.validation_n_batches),
            "inference": (options.inference_batch_size, 1, options.inference_n_batches),
        }[phase]
        trains, world = phase == "training", devices.world
        if trains and size < world.size:
            raise UserError(f"--training_dataset: {world.size} processes need as many samples")
        per_call = per_device * devices.count
        per_step = min(per_call * calls * world.size, size)
        samples = size if limit == -1 else min(size, limit * per_step)
        return cls(trains, size, samples, per_step, per_call, world)

    @property
    def own_samples(self) -> int:
        return len(range(self.world.rank, self.samples, self.world.size))

    def steps(self, skip: int = 0) -> int:
        """Training leaves out a short last batch, which would get a full step's weight."""
        if self.trains:
            return max(self.samples - skip, 0) // self.per_step
        return math.ceil(self.own_samples / self.per_call)

    def picks(
        self, seed: int, epoch: int, skip: int, weights: np.ndarray | None = None
    ) -> Iterator[StepIndices]:
        """A sample's place and seed depend on neither the batch size nor the processes."""
        generator = np.random.default_rng([seed, epoch])
        order = generator.permutation(self.size) if self.trains else np.arange(self.size)
        if weights is not None:
            order = generator.choice(self.size, self.size, p=weights / weights.sum())
        seeds = generator.integers(2**63, size=self.samples)
        # Every n-th for each process: none is repeated to even the shares out.
        stride = self.per_step if self.trains else self.per_call * self.world.size
        for step in range(self.steps(skip)):
            start = skip + step * stride
            own = slice(start + self.world.rank, min(start + stride, self.samples), self.world.size)
            picks = StepIndices(zip(order[own].tolist(), seeds[own].tolist(), strict=True))
            picks.step_seed = int(seeds[start])
            yield picks
