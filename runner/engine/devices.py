"""The hardware that a run uses."""

import os
from dataclasses import dataclass

import torch

from runner.config.options import Options
from runner.console import warn


@dataclass(frozen=True)
class Devices:
    gpus: list[int]

    @property
    def main(self) -> torch.device:
        return torch.device("cuda", self.gpus[0]) if self.gpus else torch.device("cpu")

    @property
    def count(self) -> int:
        return len(self.gpus) or 1

    def __str__(self) -> str:
        names = [torch.cuda.get_device_name(gpu) for gpu in self.gpus]
        return ", ".join(names) or f"CPU, {torch.get_num_threads()} threads"


def choose_devices(options: Options) -> Devices:
    if options.no_cuda or options.number_gpus == 0:
        return Devices([])
    present = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if options.number_gpus > present:
        using = f"all {present}" if present else "the CPU"
        warn(f"--number_gpus {options.number_gpus}: {present} found, so using {using}")
    wanted = present if options.number_gpus == -1 else min(options.number_gpus, present)
    return Devices(list(range(wanted)))


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # unlike cpu_count, it respects a job's allotment
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
