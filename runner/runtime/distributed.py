"""The processes of one run: one, or as many as torchrun has started."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from runner.console import console
from runner.errors import UserError

Value = TypeVar("Value")


@dataclass(frozen=True)
class World:
    """They talk over gloo, on the CPU, so that agreeing on something never waits for a GPU."""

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
        """For weights and gradients that are on GPUs. Windows has no NCCL."""
        return dist.new_group(backend="nccl" if dist.is_nccl_available() else "gloo")

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, by rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def all_reduce_max(self, number: int) -> int:
        if self.size == 1:
            return number
        dist.all_reduce(self._number.fill_(number), dist.ReduceOp.MAX)
        return int(self._number)

    @cached_property
    def _number(self) -> torch.Tensor:
        """The buffer for `all_reduce_max`.

        It is kept, since torch 2.6 may hang if gloo frees a tensor while the group is destroyed.
        """
        return torch.tensor(0)

    def barrier(self) -> None:
        self.all_reduce_max(0)


@contextmanager
def process_group() -> Iterator[World]:
    # Cluster shells export WORLD_SIZE to anything; torchrun also sets LOCAL_RANK.
    size = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
    if size == 1:
        yield World()
        return
    # A group that outlives the run aborts the process, now and then, as Python exits. Imported
    # later, as the first optimizer does, this module would hold it for good in default arguments.
    import_module("torch.distributed.nn")
    _connect()
    local_rank, local_size = os.environ["LOCAL_RANK"], os.environ.get("LOCAL_WORLD_SIZE", 1)
    world = World(dist.get_rank(), size, int(local_rank), int(local_size))
    console.rank = world.rank
    try:
        with _noticing_a_loss():
            yield world
    finally:
        gc.collect()  # DDP holds the group too, from inside a reference cycle
        dist.destroy_process_group()


def _connect() -> None:
    try:
        dist.init_process_group("gloo")
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rpartition("] ")[2]
        raise UserError(
            f"cannot reach the run's other processes ({cause}). Name the network device in "
            "GLOO_SOCKET_IFNAME; with --max-restarts, start torchrun with --rdzv_backend c10d and "
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, or it keeps the dead processes' addresses"
        ) from error


@contextmanager
def _noticing_a_loss() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error):
            raise
        raise UserError("another process of this run has ended; its message says why") from error
