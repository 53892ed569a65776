"""Reading a stream, which is a dataset that can only be iterated, and splitting it among readers.

A reader is one worker of one process. To the stream, all readers look like the workers of a single
process, so a stream that splits itself by `get_worker_info()` is split across processes too. From
any other stream, each reader takes every n-th item.
"""

import copy
import hashlib
import random
import zlib
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset
from torch.utils.data._utils import worker as torch_worker

from runner.console import warn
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
        self.worker_info = _WorkerInfo(worker, workers, self._seed_at(0) % 2**31, self._stream)
        self._items: Iterator[Any] | None = None
        #: How many items the stream has given.
        self.position = 0
        if hasattr(stream, "set_epoch"):
            self._stream.set_epoch(epoch)
        elif epoch:
            for value in getattr(self._stream, "__dict__", {}).values():
                _reseed(value, epoch)

    def take(self, count: int, start: int = 0, stride: int = 1) -> list[Any]:
        """Return the next `count` items, taking only every `stride`-th, from `start` on."""
        return self._read(count * stride, lambda offset: offset % stride == start)

    def skip(self, count: int) -> None:
        self._read(count, lambda offset: False)

    def _read(self, count: int, is_kept: Callable[[int], bool]) -> list[Any]:
        kept = []
        with self._as_worker():
            for offset in range(count):
                # All readers get the same seeds, so that they shuffle alike before they split.
                seed_cpu(self._seed_at(self.position))
                if self._items is None:
                    self._items = iter(self._stream)
                try:
                    item = next(self._items)
                except StopIteration:
                    break
                self.position += 1
                if is_kept(offset):
                    kept.append(item)
        return kept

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
                yield
        finally:
            torch_worker._worker_info = real

    def _seed_at(self, position: int) -> int:
        digest = hashlib.sha256(f"{self._seed} {self._epoch} {position}".encode()).digest()
        return int.from_bytes(digest[:7])


def _reseed(value: Any, epoch: int) -> None:
    """Move a stream's own generator on, if this is one. In a new copy it would repeat itself."""
    if isinstance(value, random.Random):
        value.seed(value.getrandbits(32) + epoch)
    elif isinstance(value, np.random.RandomState):
        value.seed([value.randint(2**31), epoch])
    elif isinstance(value, np.random.Generator):
        seed = [int(value.integers(2**31)), epoch]
        value.bit_generator.state = type(value.bit_generator)(seed).state
    elif isinstance(value, torch.Generator):
        value.manual_seed(int(torch.randint(2**31, (), generator=value)) + epoch)


class _WorkerInfo:
    """Stands in for torch's WorkerInfo, and notes what the stream asks of it."""

    def __init__(self, worker: int, workers: int, seed: int, dataset: Any) -> None:
        self._values = {"id": worker, "num_workers": workers}
        self.seed, self.dataset = seed + worker, dataset
        self.asked: set[str] = set()

    def __getattr__(self, name: str) -> int:
        if name not in ("id", "num_workers"):
            raise AttributeError(name)
        self.asked.add(name)
        return self._values[name]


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


def plan_split(
    stream: Any, workers: int, world: World, keeps_order: bool = False, is_object: bool = False
) -> Split:
    """Read a stream's first items in several ways, to see how it can be split.

    Args:
        workers: The most readers that this process may have.
        keeps_order: Whether the readers have to stride, so that each item's position is known.
        is_object: Whether a script built it, and so may have given each process its own part.
    """
    reader = StreamReader(stream)
    start = _next_checksum(reader)
    if reader.worker_info.asked == {"id"}:
        warn("the stream asks for its worker's id but not for their number, so it is read as id 0")
    is_repeatable = all(world.gather(start == _next_checksum(StreamReader(stream))))
    rank, processes = world.rank, world.size
    if is_repeatable and len(set(world.gather(start))) > 1:
        if is_object:
            warn("each process has a different stream, so they are taken to be split already")
            rank, processes = 0, 1
        else:
            is_repeatable = False
    elif is_object and processes > 1 and not is_repeatable:
        warn("the stream is split among the processes, so each must be given the whole of it")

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
        asks = last.worker_info.asked == {"id", "num_workers"}
        return asks and of_last is not None and of_last != _next_checksum(first)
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
