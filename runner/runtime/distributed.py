"""Distributed training: the processes that torchrun has started, and their collectives."""

import gc
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from runner.console import console
from runner.errors import UserError

Value = TypeVar("Value")
#: This is enough for the logged values of a step.
_SMALL_BYTES = 4096


@dataclass(frozen=True)
class World:
    """The processes of a run. Its collectives use gloo on the CPU, so they never wait for a GPU.

    Args:
        rank: This process's number, from 0.
        size: The number of processes.
        local_rank: This process's number on its machine.
        local_size: The number of processes on its machine.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is the process that writes records and checkpoints."""
        return self.rank == 0

    @cached_property
    def gpu_group(self) -> Any:
        """The process group for GPU tensors: NCCL, or gloo where that is missing (Windows)."""
        return dist.new_group(backend="nccl" if dist.is_nccl_available() else "gloo")

    def gather(self, value: Value) -> list[Value]:
        """Return every process's value, in the order of their ranks."""
        if self.size == 1:
            return [value]
        # A small value takes one collective. `all_gather_object` takes two, and is far slower.
        own, by_rank = self._gather_buffers
        pickled = pickle.dumps(value)
        is_small = len(pickled) < len(own)
        own.numpy()[0] = is_small
        if is_small:
            own.numpy()[1 : 1 + len(pickled)] = np.frombuffer(pickled, np.uint8)
        dist.all_gather(by_rank, own)
        received = [each.numpy() for each in by_rank]
        if all(each[0] for each in received):
            return [pickle.loads(each[1:].data) for each in received]  # It ignores what follows.
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def all_reduce_max(self, number: int) -> int:
        """Return the highest of all processes' numbers."""
        if self.size == 1:
            return number
        dist.all_reduce(self._buffer.fill_(number), dist.ReduceOp.MAX)
        return int(self._buffer)

    @cached_property
    def _buffer(self) -> torch.Tensor:
        # Cached, since torch 2.6 may hang if gloo frees a tensor while the group is destroyed.
        return torch.tensor(0)

    @cached_property
    def _gather_buffers(self) -> tuple[torch.Tensor, list[torch.Tensor]]:
        own, *by_rank = torch.zeros(1 + self.size, _SMALL_BYTES, dtype=torch.uint8)
        return own, by_rank

    def barrier(self) -> None:
        """Wait until all processes have come here."""
        self.all_reduce_max(0)


#: The world inside `process_group(independent=True)`, and a single process elsewhere.
independent_world = ContextVar("independent_world", default=World())  # noqa: B039 (it is frozen)
_ENDLESS = timedelta(days=20)


@contextmanager
def process_group(independent: bool = False) -> Iterator[World]:
    """Yield the `World`. Under torchrun, set up the process group for the block.

    Args:
        independent: Each process does its own part of the work. A predictor then takes this
            process's GPU, and a process waits for the others however long they need.
    """
    # Clusters may set WORLD_SIZE for any process; only torchrun also sets LOCAL_RANK.
    size = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
    if size == 1:
        yield World()
        return
    # A group that outlives the run sometimes aborts the process at exit. If the first optimizer
    # imported this module later, its default arguments would keep the group alive for good.
    import_module("torch.distributed.nn")
    _connect(_ENDLESS if independent else None)
    local_rank, local_size = os.environ["LOCAL_RANK"], os.environ.get("LOCAL_WORLD_SIZE", 1)
    world = World(dist.get_rank(), size, int(local_rank), int(local_size))
    console.rank = world.rank
    token = independent_world.set(world if independent else World())
    try:
        yield world
    except RuntimeError as error:
        if "gloo" not in str(error):
            raise
        raise UserError("another process of this run has ended; its message says why") from error
    finally:
        independent_world.reset(token)
        gc.collect()  # DDP holds the group too, from inside a reference cycle
        dist.destroy_process_group()


@contextmanager
def as_only_process() -> Iterator[None]:
    """Make the code in the block see itself as rank 0 of 1, however it asks."""
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    real = {name: os.environ[name] for name in alone if name in os.environ}
    group = dist.group.WORLD if dist.is_available() else None
    os.environ.update({name: alone[name] for name in real})
    if group is not None:
        dist.group.WORLD = dist.ProcessGroup(dist.HashStore(), 0, 1)
    try:
        yield
    finally:
        os.environ.update(real)
        if group is not None:
            dist.group.WORLD = group


def _connect(timeout: timedelta | None) -> None:
    try:
        dist.init_process_group("gloo", timeout=timeout)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rpartition("] ")[2]
        raise UserError(
            f"cannot reach the run's other processes ({cause}). Name the network device in "
            "GLOO_SOCKET_IFNAME; with --max-restarts, start torchrun with --rdzv_backend c10d and "
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, or it keeps the dead processes' addresses"
        ) from error
