"""Batches from a dataset, the same ones whatever the number of workers."""

import ctypes
import math
import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from runner.config.config import Config
from runner.engine.build import blamed
from runner.engine.devices import Devices, usable_cores
from runner.engine.randomness import preserved_randomness, seed_cpu
from runner.errors import UserError
from runner.samples import Batch, stack_by_shape
from runner.task import Task

#: The samples of one batch: each one's index, and the seed of its random choices.
Picks = list[tuple[int, int]]


class Feed:
    """One phase's batches. Each comes as a list, with one entry per shape of sample in it."""

    def __init__(
        self, dataset: Any, phase: str, config: Config, task: Task, devices: Devices
    ) -> None:
        options = config.options
        per_device, limit = {
            "training": (options.batch_size, options.train_n_batches),
            "validation": (options.batch_size, options.validation_n_batches),
            "inference": (options.inference_batch_size, options.inference_n_batches),
        }[phase]
        self.dataset = dataset
        self.phase = phase
        self.batch_size = min(per_device * devices.count, len(dataset))
        #: How many samples one pass holds.
        self.samples = len(dataset) if limit == -1 else min(len(dataset), limit * self.batch_size)
        if phase == "training":  # a short last batch would get a full step's weight
            self.samples -= self.samples % self.batch_size
        self._config = config
        self._device = devices.main
        self._plan = _Plan()
        self._closed = multiprocessing.RawValue(ctypes.c_bool, False)
        workers = min(options.number_workers, usable_cores(), self.count_batches(self.samples))
        self._loader: DataLoader[Any] | None = DataLoader(
            _Fetcher(dataset, task, phase),
            sampler=self._plan,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            worker_init_fn=partial(_leave_signals_to_the_run, self._closed),
            persistent_workers=phase == "training" and workers > 0,
            pin_memory=bool(devices.gpus),
            generator=torch.Generator(),  # or starting the workers would draw from the global one
        )

    def count_batches(self, samples: int) -> int:
        return math.ceil(samples / self.batch_size)

    def batches(self, epoch: int = 0, skip: int = 0) -> Iterator[list[Batch]]:
        """One pass, without its first `skip` samples. Only training shuffles."""
        assert self._loader is not None
        generator = np.random.default_rng([self._config.options.seed, epoch])
        size = len(self.dataset)
        order = generator.permutation(size) if self.phase == "training" else np.arange(size)
        seeds = generator.integers(2**63, size=self.samples)
        self._plan.set(order[skip : self.samples], seeds[skip:], self.batch_size)
        for fetched in self._loader:
            if isinstance(fetched, UserError):
                raise blamed(fetched, self._config, f"{self.phase}_dataset")
            yield [batch.to(self._device) for batch in fetched]

    def close(self) -> None:
        self._closed.value = True
        self._loader = None  # which ends its workers


class _Plan:
    """The sampler. It changes in place, since workers that persist keep their loader."""

    def set(self, indices: np.ndarray, seeds: np.ndarray, batch_size: int) -> None:
        self._indices, self._seeds, self._batch_size = indices, seeds, batch_size

    def __iter__(self) -> Iterator[Picks]:
        for start in range(0, len(self._indices), self._batch_size):
            part = slice(start, start + self._batch_size)
            yield list(zip(self._indices[part].tolist(), self._seeds[part].tolist(), strict=True))


class _Fetcher(Dataset[Any]):
    def __init__(self, dataset: Any, task: Task, phase: str) -> None:
        self._dataset, self._task, self._phase = dataset, task, phase

    def __getitem__(self, picks: Picks) -> list[Batch] | UserError:
        samples = []
        try:
            with nullcontext() if get_worker_info() else _as_in_a_worker():
                for index, seed in picks:
                    seed_cpu(seed)
                    samples.append((index, self._task.prepare(self._dataset[index], self._phase)))
        except UserError as error:
            return error  # raised, it would leave a worker with a traceback in its message
        return stack_by_shape(samples)


@contextmanager
def _as_in_a_worker() -> Iterator[None]:
    """With its own random draws, and on one thread: more would round sums differently."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with preserved_randomness():
            yield
    finally:
        torch.set_num_threads(threads)


def _unchanged(fetched: Any) -> Any:
    return fetched


def _leave_signals_to_the_run(closed: ctypes.c_bool, worker: int) -> None:
    """Ctrl-C and job schedulers signal every process, but only the run knows when to stop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if closed.value else None)
