"""Seeding, saving and restoring the global random generators of Python, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from runner.runtime.devices import Devices


def seed_cpu(seed: int) -> None:
    """Seed Python, NumPy and torch (CPU). Unlike `torch.manual_seed`, fast enough per sample."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    seed_cpu(seed)


@contextmanager
def preserve_rng_state(devices: Devices | None = None) -> Iterator[None]:
    """Restore the CPU's RNG state after the block, and also that of `devices` if given."""
    state = get_rng_state(devices or Devices())
    try:
        yield
    finally:
        set_rng_state(state, devices or Devices())


def get_rng_state(devices: Devices) -> dict[str, Any]:
    """Return every generator's state, as plain values that a weights-only load accepts."""
    numpy: Any = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:]),
        "torch": torch.get_rng_state(),
        "mps": [torch.mps.get_rng_state()] if devices.mps else [],
        "cuda": [torch.cuda.get_rng_state(gpu) for gpu in devices.gpus],
    }


def set_rng_state(state: dict[str, Any], devices: Devices) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].clone())
    for gpu, generator in zip(devices.gpus, state["cuda"], strict=False):
        torch.cuda.set_rng_state(generator.clone(), gpu)
    if devices.mps and state["mps"]:
        torch.mps.set_rng_state(state["mps"][0].clone())
