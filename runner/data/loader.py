"""Batches from a dataset, the same ones whatever the number of workers."""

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

from runner.components.signature import optional_method
from runner.config.config import Config
from runner.config.instantiate import blamed
from runner.config.slots import Slot
from runner.console import warn
from runner.data.concat import members_of
from runner.data.sampler import BatchSampler, StepIndices
from runner.data.workers import (
    NoSharedMemory,
    check_shared_memory,
    iterate,
    leave_signals_to_the_run,
    start_method,
    workers_that_fit,
)
from runner.errors import UserError, reporting_out_of_memory
from runner.runtime.devices import Devices, usable_cores
from runner.runtime.seeding import preserve_rng_state, seed_cpu
from runner.samples import Batch, map_tensors, stack_by_shape, tensors_in
from runner.task import Task


class Loader:
    """One dataset's steps. Each is a list of batches: more than one if they are accumulated, or
    if the samples differ in shape."""

    def __init__(
        self, dataset: Any, slot: Slot, config: Config, task: Task, devices: Devices
    ) -> None:
        options, phase = config.options, slot.phase
        self.dataset = dataset
        self.name = slot.data_name
        self.sampler = BatchSampler.of(len(dataset), phase, options, devices)
        self._slot, self._config, self._task, self._device = slot, config, task, devices.main
        self._fetcher = _Fetcher(dataset, task, phase, self.sampler.per_call)
        self._plan = _Plan()
        self._pins_memory, self._processes = bool(devices.gpus), devices.world.local_size
        cores = max(usable_cores() // devices.world.local_size, 1)
        offer = optional_method(dataset, "batch_maker", 1) if phase == "training" else None
        self._make_batch = offer(devices.main) if offer else None
        self._open_loader(min(options.number_workers, cores, self.sampler.steps()))

    def _open_loader(self, workers: int) -> None:
        self._workers = workers
        self._fetcher.sharing_workers = workers * self._processes
        self._closed = multiprocessing.RawValue(ctypes.c_bool, False)
        self._loader: DataLoader[Any] | None = DataLoader(
            self._fetcher,
            sampler=self._plan,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            worker_init_fn=partial(leave_signals_to_the_run, self._closed),
            multiprocessing_context=start_method() if workers else None,
            persistent_workers=self.sampler.trains and workers > 0,
            pin_memory=self._pins_memory,
            generator=torch.Generator(),  # or starting the workers would draw from the global one
        )

    def steps(
        self, epoch: int = 0, skip: int = 0, feedback: Mapping[str, Any] | None = None
    ) -> Iterator[list[Batch]]:
        """One pass on the device, without its first `skip` samples."""
        weights, seed = None, int(self._config.options.seed)
        if self.sampler.trains:
            members = [*members_of(self.dataset).values()]
            weights = self._task.sampling_weights(members, feedback or {})
        self._plan.picks = partial(self.sampler.picks, seed, epoch, skip, weights)
        if self._make_batch:
            return map(self._made, self._plan)
        if self._device.type == "cuda":
            return _prefetched(self._fetched(), self._device)
        return ([batch.to(self._device) for batch in step] for step in self._fetched())

    def checksum(self) -> int:
        """Of the first sample, to tell a dataset that has moved from another one."""
        batch = self.example()
        tensors = tensors_in((batch.inputs, batch.target))
        return zlib.crc32(b"".join(tensor.float().numpy().tobytes() for tensor in tensors))

    @cached_property
    def fingerprint(self) -> list[float]:
        """The mean size of the values in the first, middle and last samples; empty if they fail."""
        size = len(self.dataset)
        try:
            batches = self._checked(
                self._fetcher[StepIndices((n, 0) for n in (0, size // 2, size - 1))]
            )
        except Exception:  # training will come to that sample, and report it
            return []
        tensors = tensors_in([(batch.inputs, batch.target) for batch in batches])
        return [row.double().abs().nanmean().item() for t in tensors for row in t]

    def example(self) -> Batch:
        """The first sample, alike in every process."""
        (batch,) = self._checked(self._fetcher[StepIndices([(0, 0)])])
        return batch

    def close(self) -> None:
        self._closed.value = True
        self._loader = None  # which ends its workers

    def _made(self, picks: StepIndices) -> list[Batch]:
        """By the dataset itself and on the device, so that no worker ever starts."""
        assert self._make_batch
        batches = []
        for start in range(0, len(picks), self.sampler.per_call):
            indices, seeds = map(list, zip(*picks[start:][: self.sampler.per_call], strict=True))
            made = self._make_batch(indices, seeds)
            batches.append(Batch(made.inputs, made.target, made.extras, indices).to(self._device))
        return batches

    def _fetched(self) -> Iterator[list[Batch]]:
        assert self._loader is not None
        self._plan.done, done = 0, 0
        while True:
            try:
                for fetched in iterate(self._loader):
                    if isinstance(fetched, NoSharedMemory):
                        raise fetched
                    yield self._checked(fetched)
                    done += 1
                return
            except NoSharedMemory as error:
                step_bytes = error.step_bytes
            self._plan.done = done
            self._use_fewer_workers(step_bytes)

    def _use_fewer_workers(self, step_bytes: int) -> None:
        self.close()
        workers = min(workers_that_fit(step_bytes * self._processes), self._workers // 2)
        warn(
            f"/dev/shm is too small for {self.name} batches of {step_bytes / 2**20:,.0f} MB, so "
            f"data is loaded by {workers} workers in place of {self._workers}. The results are "
            "the same; for speed, enlarge it, as with docker run --shm-size 8g"
        )
        self._open_loader(workers)

    def _checked(self, fetched: list[Batch] | Exception) -> list[Batch]:
        if isinstance(fetched, UserError):
            raise blamed(fetched, self._config, self._slot.name)
        assert isinstance(fetched, list)
        return fetched


def _prefetched(steps: Iterator[list[Batch]], device: torch.device) -> Iterator[list[Batch]]:
    """Copy each step's batches on a side stream, while the step before is being computed."""
    side = torch.cuda.Stream(device)

    def start_copying() -> list[Batch] | None:
        step = next(steps, None)
        with torch.cuda.stream(side):
            return step and [batch.to(device) for batch in step]

    ahead = start_copying()
    while ahead:
        main, ready = torch.cuda.current_stream(device), ahead
        main.wait_stream(side)
        for batch in ready:  # or its memory could go to the next copy while it is still in use
            map_tensors(
                methodcaller("record_stream", main), (batch.inputs, batch.target, batch.extras)
            )
        ahead = start_copying()
        yield ready


class _Plan:
    """The sampler. It changes in place, since workers that persist keep their loader."""

    picks: Callable[[], Iterator[StepIndices]]
    #: The steps that an earlier loader has given in this pass.
    done = 0

    def __iter__(self) -> Iterator[StepIndices]:
        return islice(self.picks(), self.done, None)


class _Fetcher(Dataset[Any]):
    def __init__(self, dataset: Any, task: Task, phase: str, per_call: int) -> None:
        self._dataset, self._task, self._phase, self._per_call = dataset, task, phase, per_call
        #: How many workers on this machine may fill shared memory at once.
        self.sharing_workers = 1

    def __getitem__(self, picks: StepIndices) -> list[Batch] | Exception:
        try:
            with reporting_out_of_memory("lower --batch_size or --number_workers"):
                return self._fetch(picks)
        except (UserError, NoSharedMemory) as error:
            return error  # raised, it would leave a worker with a traceback in its message

    def _fetch(self, picks: StepIndices) -> list[Batch]:
        samples = []
        with nullcontext() if get_worker_info() else _as_in_a_worker():
            for index, seed in picks:
                seed_cpu(seed)
                sample = self._task.read_sample(self._dataset, index, self._phase, picks.step_seed)
                samples.append((index, sample))
        if get_worker_info():  # which stacks them straight into shared memory
            tensors = tensors_in([(s.inputs, s.target, s.extras) for _, s in samples])
            check_shared_memory(sum(tensor.nbytes for tensor in tensors), self.sharing_workers)
        starts = range(0, len(samples), self._per_call)
        return [
            b for start in starts for b in stack_by_shape(samples[start : start + self._per_call])
        ]


@contextmanager
def _as_in_a_worker() -> Iterator[None]:
    """With its own random draws, and on one thread: more would round sums differently."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with preserve_rng_state():
            yield
    finally:
        torch.set_num_threads(threads)


def _unchanged(fetched: Any) -> Any:
    return fetched
