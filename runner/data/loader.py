"""The data loader. It gives the same batches whatever the number of workers."""

import ctypes
import multiprocessing
import zlib
from collections.abc import Callable, Iterator, Mapping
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
from runner.data.concat import members_of
from runner.data.sampler import BatchSampler, StepIndices
from runner.errors import UserError, reporting_out_of_memory
from runner.hooks import DatasetHooks, hooks_of
from runner.runtime.devices import Devices, usable_cores
from runner.runtime.seeding import preserve_rng_state, seed_cpu
from runner.samples import Batch, Phase, map_tensors, stack_by_shape, tensors_in
from runner.task import Task


class Loader:
    """Wraps torch's DataLoader to load one dataset step by step.

    A step is a list of batches: several if gradients are accumulated or samples differ in shape.
    """

    def __init__(
        self, dataset: Any, slot: Slot, config: Config, task: Task, devices: Devices
    ) -> None:
        self.dataset, self.name, self.phase = dataset, slot.data_name, Phase(slot.phase)
        self.sampler = BatchSampler.of(len(dataset), self.phase, config.options, devices)
        self.slot, self._config, self._task, self._devices = slot.name, config, task, devices
        self._reader = _StepReader(dataset, task, slot.phase, self.sampler.per_call)
        self._epoch_sampler = _EpochSampler()
        self._loader: DataLoader[Any] | None = None
        self._make_batch = None
        if self.phase is Phase.TRAINING:
            self._make_batch = hooks_of(dataset, DatasetHooks).batch_maker(devices.main)
        cores = max(usable_cores() // devices.world.local_size, 1)
        self._open(min(config.options.number_workers, cores, self.sampler.steps()))

    def steps(
        self, epoch: int = 0, skip: int = 0, feedback: Mapping[str, Any] | None = None
    ) -> Iterator[list[Batch]]:
        """Iterate over one epoch on the device, without its first `skip` samples."""
        weights, seed, device = None, int(self._config.options.seed), self._devices.main
        if self.phase is Phase.TRAINING:
            members = [*members_of(self.dataset).values()]
            weights = self._task.sampling_weights(members, feedback or {})
        self._epoch_sampler.start = partial(self.sampler.epoch, seed, epoch, skip, weights)
        if self._make_batch:
            return map(self._generate, self._epoch_sampler)
        if device.type == "cuda":
            return _prefetch(self._load(), device)
        return ([batch.to(device) for batch in step] for step in self._load())

    def example(self) -> Batch:
        """Return a batch of the first sample, which is the same in every process."""
        (batch,) = self._raise_errors(self._reader[StepIndices([(0, 0)])])
        return batch

    def checksum(self) -> int:
        """Checksum the first sample, to tell a dataset that has moved from a different one."""
        batch = self.example()
        tensors = tensors_in((batch.inputs, batch.target))
        return zlib.crc32(b"".join(tensor.float().numpy().tobytes() for tensor in tensors))

    @cached_property
    def fingerprint(self) -> list[float]:
        """The mean absolute values of the first, middle and last samples, to detect new data."""
        size = len(self.dataset)
        try:
            indices = StepIndices((index, 0) for index in (0, size // 2, size - 1))
            batches = self._raise_errors(self._reader[indices])
        except Exception:  # training will come to that sample, and report it
            return []
        tensors = tensors_in([(batch.inputs, batch.target) for batch in batches])
        return [row.double().abs().nanmean().item() for t in tensors for row in t]

    def close(self) -> None:
        self._closed.value = True
        self._loader = None  # This ends its workers.

    def _open(self, num_workers: int) -> None:
        self._num_workers = num_workers
        self._reader.workers_on_machine = num_workers * self._devices.world.local_size
        self._closed = multiprocessing.RawValue(ctypes.c_bool, False)
        self._loader = DataLoader(
            self._reader,
            sampler=self._epoch_sampler,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=num_workers,
            worker_init_fn=partial(workers.ignore_stop_signals, self._closed),
            multiprocessing_context=workers.start_method() if num_workers else None,
            persistent_workers=self.phase is Phase.TRAINING and num_workers > 0,
            pin_memory=bool(self._devices.gpus),
            generator=torch.Generator(),  # Starting the workers must not use the global RNG.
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

    def _raise_errors(self, step: list[Batch] | Exception) -> list[Batch]:
        if isinstance(step, list):
            return step
        slot = self.slot
        if isinstance(step, UserError) and step.slot:  # one of several training sets
            slot, step.slot = step.slot, None
        with errors_of_slot(self._config, slot):
            raise step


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

    def __init__(self, dataset: Any, task: Task, phase: str, per_call: int) -> None:
        self._dataset, self._task, self._phase, self._per_call = dataset, task, phase, per_call
        self.workers_on_machine = 1

    def __getitem__(self, step: StepIndices) -> list[Batch] | Exception:
        try:
            with reporting_out_of_memory("lower --batch_size or --number_workers"):
                return self._read(step)
        except (UserError, workers.NoSharedMemory) as error:
            return error  # if raised in a worker, torch would put a traceback into its message

    def _read(self, step: StepIndices) -> list[Batch]:
        samples = []
        with nullcontext() if get_worker_info() else _as_in_a_worker():
            for index, seed in step:
                seed_cpu(seed)
                sample = self._task.read_sample(self._dataset, index, self._phase, step.step_seed)
                samples.append((index, sample))
        if get_worker_info():  # a worker collates straight into shared memory
            tensors = tensors_in([(s.inputs, s.target, s.extras) for _, s in samples])
            workers.check_shared_memory(sum(t.nbytes for t in tensors), self.workers_on_machine)
        batches = []
        for start in range(0, len(samples), self._per_call):
            batches += stack_by_shape(samples[start : start + self._per_call])
        return batches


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
