"""Reading a stream, which is a dataset that can only be iterated, and splitting it among readers.

A reader is one worker of one process. To the stream, all readers look like the workers of a single
process, so a stream that splits itself by `get_worker_info()` is split across processes too. From
any other stream, each reader takes every n-th item.
"""

import copy
import zlib
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset
from torch.utils.data._utils import worker as torch_worker

from runner.errors import UserError
from runner.runtime.distributed import World, as_only_process
from runner.runtime.seeding import preserve_rng_state, seed_cpu

#: How many items are compared to see how a stream behaves.
_PROBE_ITEMS = 8


def is_stream(dataset: Any) -> bool:
    """Tell whether a dataset is read by iterating, like an `IterableDataset`, and not by index."""
    if isinstance(dataset, IterableDataset):
        return not (has_getitem(dataset) and isinstance(dataset, Sized))
    return hasattr(dataset, "__iter__") and not has_getitem(dataset)


def has_getitem(dataset: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) not in (None, Dataset.__getitem__)


def has_state(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def size_of(dataset: Any) -> int:
    """Return a dataset's length, or 0 for a stream that does not know it."""
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return 0


def first_items(dataset: Any, count: int) -> list[Any]:
    """Read up to `count` items from the start of any dataset."""
    if is_stream(dataset):
        return StreamReader(dataset).take(count)
    return [dataset[index] for index in range(min(count, len(dataset)))]


class StreamReader:
    """Iterates over a private copy of a stream, which sees itself as one worker of several.

    Args:
        worker: The worker's number, of `workers`, that `get_worker_info()` gives the stream.
        seed: With the epoch and the position, it seeds the global generators for the stream.
        epoch: What the stream's `set_epoch` gets.
    """

    def __init__(
        self, stream: Any, worker: int = 0, workers: int = 1, seed: int = 0, epoch: int = 0
    ) -> None:
        try:
            self._stream = copy.deepcopy(stream)
        except TypeError:  # It holds something like an open file.
            self._stream = copy.copy(stream)
        self._seed, self._epoch = seed, epoch
        self.worker_info = _WorkerInfo(worker, workers, self._seed_at(0), self._stream)
        self._items: Iterator[Any] | None = None
        #: How many items the stream has given.
        self.position = 0
        if hasattr(stream, "set_epoch"):
            self._stream.set_epoch(epoch)

    def take(self, count: int, start: int = 0, stride: int = 1) -> list[Any]:
        """Return the next `count` items, taking only every `stride`-th, from `start` on."""
        kept = []
        with self._as_worker():
            if self._items is None:
                self._items = iter(self._stream)
            for offset, item in enumerate(islice(self._items, count * stride)):
                self.position += 1
                if offset % stride == start:
                    kept.append(item)
        return kept

    def skip_to(self, position: int, block: int) -> None:
        """Read and drop items, in the blocks in which they were read, since those set the seeds."""
        while self.position < position and self.take(min(block, position - self.position)):
            pass

    def state_dict(self) -> Any:
        """Return the stream's own state, or None if it has none that a checkpoint can hold."""
        if not has_state(self._stream):
            return None
        with self._as_worker():
            state = self._stream.state_dict()
        return copy.deepcopy(state) if _is_storable(state) else None

    def load_state_dict(self, state: Any, position: int) -> None:
        self.position = position
        with self._as_worker():
            self._stream.load_state_dict(copy.deepcopy(state))

    @contextmanager
    def _as_worker(self) -> Iterator[None]:
        real = torch_worker._worker_info
        torch_worker._worker_info = self.worker_info  # type: ignore[assignment]
        try:
            with as_only_process(), preserve_rng_state():
                # All readers get the same seed, so that they shuffle alike before they split.
                seed_cpu(self._seed_at(self.position))
                yield
        finally:
            torch_worker._worker_info = real

    def _seed_at(self, position: int) -> int:
        return int(np.random.default_rng([self._seed, self._epoch, position]).integers(2**31))


class _WorkerInfo:
    """Stands in for torch's WorkerInfo, and notes whether the stream asks which worker it is."""

    def __init__(self, worker: int, workers: int, seed: int, dataset: Any) -> None:
        self._id, self.num_workers, self.seed, self.dataset = (
            worker,
            workers,
            seed + worker,
            dataset,
        )
        self.was_asked = False

    @property
    def id(self) -> int:
        self.was_asked = True
        return self._id


@dataclass(frozen=True)
class Split:
    """How a stream is divided among its readers.

    Args:
        workers: The readers in this process.
        first: The number of the first of them.
        readers: How many readers share the stream.
        is_by_stream: Whether the stream gives each worker its own part. If not, readers stride.
        is_repeatable: Whether the stream gives the same items each time that it is read.
    """

    workers: int
    first: int
    readers: int
    is_by_stream: bool
    is_repeatable: bool


def plan_split(stream: Any, workers: int, world: World, keeps_order: bool = False) -> Split:
    """Read a stream's first items in several ways, to see how it can be split.

    Args:
        workers: The most readers that this process may have.
        keeps_order: Whether the readers have to stride, so that each item's position is known.
    """
    start = _next_checksum(StreamReader(stream))
    is_repeatable = all(world.gather(start == _next_checksum(StreamReader(stream))))
    # A script may have given each process its own part already.
    is_split_by_rank = is_repeatable and len(set(world.gather(start))) > 1
    rank, processes = (0, 1) if is_split_by_rank else (world.rank, world.size)

    if not keeps_order:
        for count in range(workers, 0, -1):  # With fewer shards than readers, use fewer workers.
            readers = count * processes
            if readers > 1 and all(world.gather(_splits_itself(stream, readers))):
                return Split(count, rank * count, readers, True, is_repeatable)
    if not is_repeatable and processes > 1:
        raise UserError(
            f"its order differs each time that it is read, so {processes} processes cannot share "
            "it; give its shuffle a seed, or give it at least one shard for each process"
        )
    count = workers if is_repeatable and not keeps_order else 1
    return Split(count, rank * count, count * processes, False, is_repeatable)


def _splits_itself(stream: Any, readers: int) -> bool:
    """Tell whether the first and the last of so many workers each get items of their own."""
    first, last = StreamReader(stream, 0, readers), StreamReader(stream, readers - 1, readers)
    try:
        of_last = _next_checksum(last)
        return (
            of_last is not None and last.worker_info.was_asked and of_last != _next_checksum(first)
        )
    except Exception:  # WebDataset raises for a worker that gets no shard.
        return False


def _is_storable(value: Any) -> bool:
    """Tell whether a checkpoint can hold a value, and load it again without running code."""
    if type(value) is dict:
        value = list(value.items())
    if type(value) in (list, tuple):
        return all(map(_is_storable, value))
    return type(value) in (type(None), bool, int, float, str, bytes, torch.Tensor)


def checksum_of(items: list[Any]) -> int | None:
    """Checksum the first few items. Return None if there are none."""
    return zlib.crc32(_as_bytes(items[:_PROBE_ITEMS])) if items else None


def _next_checksum(reader: StreamReader) -> int | None:
    return checksum_of(reader.take(_PROBE_ITEMS))


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, Mapping):
        value = list(value.values())
    elif hasattr(value, "__dataclass_fields__"):
        value = [getattr(value, name) for name in value.__dataclass_fields__]
    if isinstance(value, list | tuple):
        return b",".join(map(_as_bytes, value))
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    if hasattr(value, "tobytes"):  # An array or an image.
        return bytes(value.tobytes())
    return repr(value).encode() if isinstance(value, str | bytes | int | float) else b""
