"""The data loader for a stream: every sample once in an epoch, and a resume at the same sample."""

import ctypes
import math
import multiprocessing
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple, TypedDict

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from runner.config.config import Config
from runner.config.instantiate import errors_of_slot
from runner.config.slots import Slot
from runner.console import notice, warn
from runner.data import workers
from runner.data.collate import Collator
from runner.data.loader import Loader, mean_magnitudes, read_batches
from runner.data.sampler import StepIndices
from runner.data.streams import Split, StreamReader, checksum_of, first_items, has_state, plan_split
from runner.errors import UserError
from runner.runtime.devices import Devices
from runner.samples import Batch, Phase
from runner.task import Task

_INEXACT = (
    "the training stream shuffles with randomness of its own, so a run that is resumed within an "
    "epoch may repeat or miss samples; give its shuffle a seed"
)


class _ReaderPosition(TypedDict):
    """How far one reader has come. Checkpoints store these keys."""

    read: int  # The stream's items that it has read, including those of other readers.
    given: int  # The samples that it has given.
    state: Any  # The stream's `state_dict`, or None.
    next_checksum: int | None  # Of the items that come next, to check a restored state by.


_START = _ReaderPosition(read=0, given=0, state=None, next_checksum=None)


@dataclass(frozen=True)
class _Position:
    """How far one process has trained on a stream. Checkpoints store these fields.

    Args:
        passes: How many times the stream has been read to its end.
        readers: The positions of those of the process's readers that have started.
        next_reader: Whose turn it is.
    """

    passes: int = 0
    readers: dict[int, _ReaderPosition] = field(default_factory=dict)
    next_reader: int = 0


class _Read(NamedTuple):
    """One step's items from a stream, and the stream's position and state after them."""

    items: list[Any]
    position: int
    state: Any


class _Chunk(NamedTuple):
    """One step's batches from one reader, and that reader's position after them."""

    reader: int
    position: _ReaderPosition
    batches: list[Batch] | Exception


class StreamLoader(Loader):
    """Loads a stream step by step. Each step of a process comes from its next worker in turn.

    In training, an epoch is one pass over the stream, and its last steps may be short. Under
    --train_n_batches, an epoch is that many steps, and the stream goes on from epoch to epoch.
    """

    def __init__(
        self, dataset: Any, slot: Slot, config: Config, task: Task, devices: Devices
    ) -> None:
        super().__init__(dataset, slot, config, task, devices)
        # The order depends on the workers, so a number that was asked for holds on any machine.
        if config.settings["number_workers"].changed:
            self._num_workers = config.options.number_workers
        self._split = self._plan(max(self._num_workers, 1))
        self._position = self._position_after_step = _Position()
        self._steps: Iterator[list[Batch]] | None = None
        self._has_ended = False
        if self.phase is Phase.TRAINING and not (self._split.is_repeatable or has_state(dataset)):
            warn(_INEXACT)

    def steps(
        self, epoch: int = 0, skip: int = 0, feedback: Mapping[str, Any] | None = None
    ) -> Iterator[list[Batch]]:
        if self.phase is not Phase.TRAINING:
            limit = self.sampler.steps() if self.sampler.is_limited else None
            return islice(self._to_device(self._read(_Position(), deque())), limit)
        if not (skip or self.sampler.is_limited):
            self._start_pass(epoch - 1)
        self._has_ended = False
        count = self.sampler.steps(skip) if self.sampler.is_limited else math.inf
        return self._training_steps(count)

    def epoch_is_over(self, samples_in_epoch: int) -> bool:
        if self.sampler.is_limited:
            return super().epoch_is_over(samples_in_epoch)
        return self._has_ended

    def finish_step(self) -> None:
        self._position = self._position_after_step

    def state_dict(self) -> dict[str, Any]:
        split = {"workers": self._split.workers, "is_by_stream": self._split.is_by_stream}
        return {"position": asdict(self._position), "processes": self._world.size, **split}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on at a stored position, with as many workers as it had. All processes call this."""
        position = _Position(**state["position"])
        if state["processes"] == self._world.size and state["workers"] != self._split.workers:
            self._split = self._plan(state["workers"])
            notice(f"The stream keeps the {self._split.workers} workers that it had")
        now = self.state_dict()
        if any(state[key] != now[key] for key in ("processes", "workers", "is_by_stream")):
            warn("the stream is now split in another way, so it is read from its start again")
            position = _Position(position.passes)
        self._position = position

    def example(self) -> Batch:
        items, step = first_items(self.dataset, 1), StepIndices([(0, 0)])
        (batch,) = self._raise_errors(read_batches(self._collator, items, step, [1]))
        return batch

    @cached_property
    def fingerprint(self) -> list[float]:
        return mean_magnitudes([self.example()]) if self._split.is_repeatable else []

    def close(self) -> None:
        super().close()
        self._steps = None

    def _plan(self, num_workers: int) -> Split:
        keeps_order, is_object = self.phase is Phase.INFERENCE, self._config.is_object(self.slot)
        with errors_of_slot(self._config, self.slot):
            return plan_split(self.dataset, num_workers, self._world, keeps_order, is_object)

    def _start_pass(self, number: int) -> None:
        self._position, self._steps = _Position(number), None

    def _training_steps(self, count: float) -> Iterator[list[Batch]]:
        """Yield steps while any process has samples. One that has none gets no batches."""
        while count:
            if self._steps is None:
                self._positions: deque[_Position] = deque()
                self._steps = self._to_device(self._read(self._position, self._positions))
            batches = next(self._steps, [])
            sizes = self._world.gather(sum(map(len, batches)))
            if any(sizes):
                self._position_after_step = self._positions.popleft() if batches else self._position
                self.step_size, self.all_have_batches = sum(sizes), all(sizes)
                count -= 1
                yield batches
                continue
            if not any(self._world.gather(bool(self._position.readers))):
                raise UserError(f"--{self.slot}: the stream gives no samples any more")
            self._start_pass(self._position.passes + 1)
            if not self.sampler.is_limited:
                self._has_ended = True
                return

    def _read(self, start: _Position, positions: deque[_Position]) -> Iterator[list[Batch]]:
        """Yield this process's steps from a position on, and note the position after each."""
        split, trains = self._split, self.phase is Phase.TRAINING
        if start.readers and not has_state(self.dataset):
            read = sum(each["read"] for each in start.readers.values())
            notice(f"Skipping the {read:,} items of the stream that were read before")
        chunks = _ChunkReader(
            stream=self.dataset,
            collator=self._collator,
            split=split,
            start=start,
            # A stream that makes up its samples must not give validation those of training.
            seed=2 * int(self._config.options.seed) + trains,
            batch_size=self.sampler.per_call,
            chunk_size=self.sampler.per_call * (self._config.options.accumulate if trains else 1),
            world=(self._world.rank, self._world.size),
        )
        self._closed = multiprocessing.RawValue(ctypes.c_bool, False)
        num_workers = split.workers if self._num_workers or split.workers > 1 else 0
        position = start
        for reader, after, batches in workers.iterate(self._data_loader(chunks, num_workers)):
            if isinstance(batches, workers.NoSharedMemory):
                raise UserError("/dev/shm is too small for the workers; use fewer --number_workers")
            readers = position.readers | {reader: after}
            position = replace(position, readers=readers, next_reader=(reader + 1) % split.workers)
            positions.append(position)
            yield self._raise_errors(batches)


@dataclass
class _ChunkReader(IterableDataset[_Chunk]):
    """The dataset that the workers see: each reads, prepares and collates its part of a stream."""

    stream: Any
    collator: Collator
    split: Split
    start: _Position
    seed: int
    batch_size: int
    chunk_size: int
    world: tuple[int, int]

    def __iter__(self) -> Iterator[_Chunk]:
        # The DataLoader starts with its first worker, which so takes the reader whose turn it is.
        worker = get_worker_info()
        reader = ((worker.id if worker else 0) + self.start.next_reader) % self.split.workers
        start = self.start.readers.get(reader, _START)
        reads, given = self._resume(reader, start), start["given"]
        current = next(reads)
        while current.items:
            following = next(reads)
            if len(following.items) == 1 and self._avoids_lone_sample:
                current = following._replace(items=current.items + following.items)
                following = next(reads)
            batches = self._batches(current.items, reader, given)
            given += len(current.items)
            checksum = None if current.state is None else checksum_of(following.items)
            position = _ReaderPosition(
                read=current.position, given=given, state=current.state, next_checksum=checksum
            )
            yield _Chunk(reader, position, batches)
            current = following

    def _resume(self, reader: int, start: _ReaderPosition) -> Iterator[_Read]:
        """Go on by the stream's state if that gives the right items, and otherwise by skipping."""
        if start["state"] is not None:
            reads = self._read(reader, start["read"], start["state"])
            with suppress(Exception):  # Some streams fail on a state of their own.
                first = next(reads)
                if checksum_of(first.items) == start["next_checksum"]:
                    return chain([first], reads)
                if not self.split.is_repeatable:
                    warn(_INEXACT)
                    return chain([first], reads)
            # A shuffle buffer, for one, is seldom part of the state.
            notice("Skipping what was read, since the stream's state does not restore its order")
        return self._read(reader, start["read"], None)

    def _read(self, reader: int, position: int, state: Any) -> Iterator[_Read]:
        """Yield a reader's items for each step from a position on. At the end there are none."""
        number, readers = self.split.first + reader, self.split.readers
        if self.split.is_by_stream:
            stream = StreamReader(self.stream, number, readers, self.seed, self.start.passes)
            offset, stride = 0, 1
        else:
            stream = StreamReader(self.stream, 0, 1, self.seed, self.start.passes)
            offset, stride = number, readers
        if state is None:
            stream.skip(position)
        else:
            stream.load_state_dict(state, position)
        while True:
            items = stream.take(self.chunk_size, offset, stride)
            # A stream that has ended may have reset its state.
            is_full = len(items) == self.chunk_size
            yield _Read(items, stream.position, stream.state_dict() if is_full else None)

    @property
    def _avoids_lone_sample(self) -> bool:
        """Whether a last sample joins the batch before it. BatchNorm cannot train on it alone."""
        return self.collator.phase == Phase.TRAINING and self.batch_size > 1

    def _batches(self, items: list[Any], reader: int, given: int) -> list[Batch] | Exception:
        (rank, processes), count = self.world, len(items)
        first, stride = rank * self.split.workers + reader, processes * self.split.workers
        seeds = np.random.default_rng([self.seed, self.start.passes, first, given])
        step = StepIndices(enumerate(seeds.integers(2**63, size=count).tolist()))
        shared = np.random.default_rng([self.seed, self.start.passes, given])
        step.step_seed = int(shared.integers(2**63))
        sizes = [min(self.batch_size, count - start) for start in range(0, count, self.batch_size)]
        if len(sizes) > 1 and sizes[-1] == 1 and self._avoids_lone_sample:
            sizes[-2:] = [self.batch_size + 1]
        batches = read_batches(self.collator, items, step, sizes, self.split.workers)
        if isinstance(batches, list):
            for batch in batches:  # For readers that stride, these are the positions in the stream.
                batch.indices = [first + (given + index) * stride for index in batch.indices]
        return batches
