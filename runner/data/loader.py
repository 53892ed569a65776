"""The data loader, and its usual form for a dataset that is read by index."""

import ctypes
import math
import multiprocessing
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from itertools import islice
from operator import methodcaller
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from runner.config.config import Config
from runner.config.instantiate import errors_of_slot
from runner.config.slots import Slot
from runner.console import warn
from runner.data import workers
from runner.data.collate import Collator, make_collator
from runner.data.concat import members_of
from runner.data.sampler import BatchSampler, StepIndices
from runner.data.weights import weights_of_samples
from runner.errors import UserError, reporting_out_of_memory
from runner.hooks import DatasetHooks, hooks_of
from runner.runtime.devices import Devices, usable_cores
from runner.runtime.seeding import preserve_rng_state
from runner.samples import Batch, Phase, map_tensors, tensors_in
from runner.task import Task


class Loader(ABC):
    """Wraps torch's DataLoader to load one dataset step by step.

    A step is a list of batches: several if gradients are accumulated or samples differ in shape.
    """

    def __init__(
        self, dataset: Any, slot: Slot, config: Config, task: Task, devices: Devices
    ) -> None:
        self.dataset, self.name, self.phase = dataset, slot.data_name, Phase(slot.phase)
        self.sampler = BatchSampler.for_dataset(dataset, self.phase, config.options, devices)
        self.slot, self._config, self._task, self._devices = slot.name, config, task, devices
        self._world = devices.world
        self._collator = make_collator(config, task, slot.name, dataset)
        cores = max(usable_cores() // devices.world.local_size, 1)
        self._num_workers = min(config.options.number_workers, cores, self.sampler.steps())
        self._closed = multiprocessing.RawValue(ctypes.c_bool, False)
        #: The samples of the current training step, over all processes.
        self.step_size = self.sampler.per_step
        #: Whether every process has a batch in that step. At a stream's end, some may not.
        self.all_have_batches = True

    @abstractmethod
    def steps(
        self, epoch: int = 0, skip: int = 0, feedback: Mapping[str, Any] | None = None
    ) -> Iterator[list[Batch]]:
        """Iterate over one epoch on the device, without its first `skip` samples."""

    @abstractmethod
    def example(self) -> Batch:
        """Return a batch of the first sample, which is the same in every process."""

    @cached_property
    def fingerprint(self) -> list[float]:
        """The mean absolute values of a few samples, to detect new data."""
        return []

    def epoch_is_over(self, samples_in_epoch: int) -> bool:
        return not self.sampler.steps(samples_in_epoch)

    def finish_step(self) -> None:  # noqa: B027 (only a stream has a position of its own)
        """Note that the last step has been trained on, so that a resume goes on after it."""

    def state_dict(self) -> dict[str, Any]:
        """Return this process's position, if the trainer's count of samples does not give it."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Restore what `state_dict` returned."""

    def checksum(self) -> int:
        """Checksum the first sample, to tell a dataset that has moved from a different one."""
        batch = self.example()
        tensors = tensors_in((batch.inputs, batch.target))
        return zlib.crc32(b"".join(tensor.float().numpy().tobytes() for tensor in tensors))

    def close(self) -> None:
        self._closed.value = True

    def _data_loader(
        self, reader: Dataset[Any], num_workers: int, **options: Any
    ) -> DataLoader[Any]:
        return DataLoader(
            reader,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=num_workers,
            worker_init_fn=partial(workers.ignore_stop_signals, self._closed),
            multiprocessing_context=workers.start_method() if num_workers else None,
            pin_memory=bool(self._devices.gpus),
            generator=torch.Generator(),  # Starting the workers must not use the global RNG.
            **options,
        )

    def _to_device(self, steps: Iterator[list[Batch]]) -> Iterator[list[Batch]]:
        device = self._devices.main
        if device.type == "cuda":
            return _prefetch(steps, device)
        return ([batch.to(device) for batch in step] for step in steps)

    def _raise_errors(self, step: list[Batch] | Exception) -> list[Batch]:
        if isinstance(step, list):
            return step
        slot = self.slot
        if isinstance(step, UserError) and step.slot:  # one of several training sets
            slot, step.slot = step.slot, None
        with errors_of_slot(self._config, slot):
            raise step


class IndexedLoader(Loader):
    """Loads a dataset by index. It gives the same batches whatever the number of workers."""

    def __init__(
        self, dataset: Any, slot: Slot, config: Config, task: Task, devices: Devices
    ) -> None:
        super().__init__(dataset, slot, config, task, devices)
        self._reader = _StepReader(dataset, self._collator, self.sampler.per_call)
        self._epoch_sampler = _EpochSampler()
        self._loader: DataLoader[Any] | None = None
        self._make_batch, self._weights = None, None
        if self.phase is Phase.TRAINING:
            self._weights = weights_of_samples(config, dataset)
            if not self._collator.collate_fn:
                self._make_batch = hooks_of(dataset, DatasetHooks).batch_maker(devices.main)
        self._open(self._num_workers)

    def steps(
        self, epoch: int = 0, skip: int = 0, feedback: Mapping[str, Any] | None = None
    ) -> Iterator[list[Batch]]:
        weights, seed = self._weights, int(self._config.options.seed)
        if self.phase is Phase.TRAINING:
            members = [*members_of(self.dataset).values()]
            if (of_task := self._task.sampling_weights(members, feedback or {})) is not None:
                weights = of_task if weights is None else weights * of_task
        self._epoch_sampler.start = partial(self.sampler.epoch, seed, epoch, skip, weights)
        if self._make_batch:
            return map(self._generate, self._epoch_sampler)
        return self._to_device(self._load())

    def example(self) -> Batch:
        (batch,) = self._raise_errors(self._reader[StepIndices([(0, 0)])])
        return batch

    def read(self, index: int) -> Batch:
        """Return a batch of one sample, with the seed that it has in a validation."""
        steps = self.sampler.epoch(int(self._config.options.seed), 0, 0)
        pair = next((pair for step in steps for pair in step if pair[0] == index), (index, 0))
        (batch,) = self._raise_errors(self._reader[StepIndices([pair])])
        return batch

    @cached_property
    def fingerprint(self) -> list[float]:
        size = len(self.dataset)
        try:
            indices = StepIndices((index, 0) for index in (0, size // 2, size - 1))
            return mean_magnitudes(self._raise_errors(self._reader[indices]))
        except Exception:  # training will come to that sample, and report it
            return []

    def close(self) -> None:
        super().close()
        self._loader = None  # This ends its workers.

    def _open(self, num_workers: int) -> None:
        self._num_workers = num_workers
        self._reader.workers_on_machine = num_workers * self._devices.world.local_size
        self._closed = multiprocessing.RawValue(ctypes.c_bool, False)
        self._loader = self._data_loader(
            self._reader,
            num_workers,
            sampler=self._epoch_sampler,
            persistent_workers=self.phase is Phase.TRAINING and num_workers > 0,
        )

    def _generate(self, step: StepIndices) -> list[Batch]:
        """Have the dataset's `batch_maker` generate a step's batches, without workers."""
        assert self._make_batch
        batches = []
        for start in range(0, len(step), self.sampler.per_call):
            indices, seeds = map(list, zip(*step[start:][: self.sampler.per_call], strict=True))
            made = self._make_batch(indices, seeds)
            batches.append(Batch(made.inputs, made.target, made.extras, indices))
        return [batch.to(self._devices.main) for batch in batches]

    def _load(self) -> Iterator[list[Batch]]:
        """Yield the DataLoader's steps. If shared memory runs out, go on with fewer workers."""
        self._epoch_sampler.skip, done = 0, 0
        while True:
            assert self._loader is not None
            try:
                for step in workers.iterate(self._loader):
                    yield self._raise_errors(step)
                    done += 1
                return
            except workers.NoSharedMemory as error:
                step_bytes = error.step_bytes
            self._epoch_sampler.skip = done
            self.close()
            fitting = workers.workers_that_fit(step_bytes * self._devices.world.local_size)
            fewer = min(fitting, self._num_workers // 2)
            warn(
                f"/dev/shm is too small for {self.name} batches of {step_bytes / 2**20:,.0f} MB, "
                f"so data is loaded by {fewer} workers in place of {self._num_workers}. The "
                "results are the same; for speed, enlarge it, as with docker run --shm-size 8g"
            )
            self._open(fewer)


def read_batches(
    collator: Collator, dataset: Any, step: StepIndices, sizes: Sequence[int], num_workers: int = 1
) -> list[Batch] | Exception:
    """Read a step's samples into batches of these sizes. Return an error in place of raising it.

    Raised in a worker, it would get a traceback put into its message. `num_workers` is how many
    workers share the machine's shared memory.
    """
    advice, is_worker = "lower --batch_size or --number_workers", get_worker_info() is not None
    try:
        with reporting_out_of_memory(advice), nullcontext() if is_worker else _as_in_a_worker():
            samples = collator.read(dataset, step, step.step_seed)
            if is_worker:  # A worker collates straight into shared memory.
                step_bytes = sum(tensor.nbytes for tensor in tensors_in(samples))
                workers.check_shared_memory(step_bytes, num_workers)
            rest = iter(samples)
            return [batch for size in sizes for batch in collator.collate([*islice(rest, size)])]
    except (UserError, workers.NoSharedMemory) as error:
        return error


def mean_magnitudes(batches: list[Batch]) -> list[float]:
    """Return the mean absolute value of each sample's inputs and target."""
    tensors = tensors_in([(batch.inputs, batch.target) for batch in batches])
    return [row.double().abs().nanmean().item() for t in tensors for row in torch.atleast_1d(t)]


def _prefetch(steps: Iterator[list[Batch]], device: torch.device) -> Iterator[list[Batch]]:
    """Copy each step's batches to the GPU on a side stream, while the step before is computed."""
    side = torch.cuda.Stream(device)

    def start_copying() -> list[Batch] | None:
        step = next(steps, None)
        with torch.cuda.stream(side):
            return step and [batch.to(device) for batch in step]

    ahead = start_copying()
    while ahead:
        main, ready = torch.cuda.current_stream(device), ahead
        main.wait_stream(side)
        # Without this, the next copy could reuse the batches' memory too early.
        tensors = [(batch.inputs, batch.target, batch.extras) for batch in ready]
        map_tensors(methodcaller("record_stream", main), tensors)
        ahead = start_copying()
        yield ready


class _EpochSampler:
    """The DataLoader's sampler. It is changed in place, since persistent workers keep it."""

    start: Callable[[], Iterator[StepIndices]]
    #: The steps that an earlier DataLoader has already given in this epoch.
    skip = 0

    def __iter__(self) -> Iterator[StepIndices]:
        return islice(self.start(), self.skip, None)


class _StepReader(Dataset[Any]):
    """The dataset that the workers see: it reads, prepares and collates a whole step."""

    def __init__(self, dataset: Any, collator: Collator, per_call: int) -> None:
        self._dataset, self._collator, self._per_call = dataset, collator, per_call
        self.workers_on_machine = 1

    def __getitem__(self, step: StepIndices) -> list[Batch] | Exception:
        sizes = [self._per_call] * math.ceil(len(step) / self._per_call)
        return read_batches(self._collator, self._dataset, step, sizes, self.workers_on_machine)


@contextmanager
def _as_in_a_worker() -> Iterator[None]:
    """Use a separate RNG state and one thread, since more threads round sums differently."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with preserve_rng_state():
            yield
    finally:
        torch.set_num_threads(threads)


def _unchanged(step: Any) -> Any:
    return step
