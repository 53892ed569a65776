"""Choosing the devices of a run: CUDA GPUs, Apple's GPU or the CPU."""

import os
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch

from runner.console import warn
from runner.errors import UserError, pluralize
from runner.runtime.distributed import World


class DeviceFlags(Protocol):
    @property
    def devices(self) -> str | tuple[int, ...] | None: ...
    @property
    def number_gpus(self) -> int: ...
    @property
    def no_cuda(self) -> bool: ...


@dataclass(frozen=True)
class Devices:
    """This process's devices: some GPUs, Apple's GPU, or else the CPU."""

    gpus: list[int] = field(default_factory=list)
    mps: bool = False
    world: World = field(default_factory=World)

    @property
    def main(self) -> torch.device:
        if self.gpus:
            return torch.device("cuda", self.gpus[0])
        return torch.device("mps" if self.mps else "cpu")

    @property
    def count(self) -> int:
        return len(self.gpus) or 1

    def __str__(self) -> str:
        names = ["MPS"] if self.mps else [torch.cuda.get_device_name(gpu) for gpu in self.gpus]
        here = ", ".join(names) or f"CPU, {pluralize(torch.get_num_threads(), 'thread')}"
        return here if self.world.size == 1 else f"{self.world.size} processes, each on {here}"

    def synchronize(self) -> None:
        for gpu in self.gpus:
            torch.cuda.synchronize(gpu)
        if self.mps:
            torch.mps.synchronize()


def choose_devices(options: DeviceFlags, world: World) -> Devices:
    """Return this process's devices. Under torchrun each process gets one GPU."""
    if options.devices == "mps":
        if not torch.backends.mps.is_available():
            raise UserError("--devices mps: this machine or this build of torch has no Apple GPU")
        if world.size > 1:
            raise UserError("--devices mps: it cannot be shared by several processes")
        return Devices(mps=True)
    gpus = allowed_gpus(options)
    if gpus and world.size > 1:
        if world.local_size > len(gpus):
            raise UserError(
                f"torchrun started {world.local_size} processes here, for {len(gpus)} GPUs; "
                "lower --nproc_per_node, or use --devices cpu"
            )
        gpus = [gpus[world.local_rank]]
    if gpus:
        torch.cuda.set_device(gpus[0])
    return Devices(gpus, world=world)


def allowed_gpus(options: DeviceFlags) -> list[int]:
    """Return the indices of the GPUs that the flags allow."""
    if options.no_cuda or options.number_gpus == 0 or options.devices == "cpu":
        return []
    present = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if isinstance(options.devices, tuple) and options.devices:
        if max(options.devices) >= present:
            found = f"the GPUs here are 0 to {present - 1}" if present else "no GPU was found"
            raise UserError(f"--devices: there is no GPU {max(options.devices)}; {found}")
        return list(dict.fromkeys(options.devices))
    if options.number_gpus > present:
        using = f"all {present}" if present else "the CPU"
        warn(f"--number_gpus {options.number_gpus}: {present} found, so using {using}")
    return list(range(present if options.number_gpus == -1 else min(options.number_gpus, present)))


def has_bf16_units(device: torch.device) -> bool:
    """Tell whether a device computes in bf16 itself, and does not emulate it."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def choose_amp(
    amp: Literal["bf16", "fp16", "auto"] | None, device: torch.device
) -> Literal["bf16", "fp16"] | None:
    """Return the type of autocast that --amp means on a device."""
    if amp == "auto":
        return "bf16" if has_bf16_units(device) else None
    return amp


def set_determinism(deterministic: bool) -> None:
    torch.backends.cudnn.benchmark = not deterministic
    torch.backends.cudnn.deterministic = deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if deterministic != torch.are_deterministic_algorithms_enabled():  # a slow call
        # Only warn where no deterministic kernel exists, as for the gradient of a warp.
        torch.use_deterministic_algorithms(deterministic, warn_only=True)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # unlike cpu_count, it respects a job's CPU allocation
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
