"""Measure the engine's overhead: a run with default logging against a bare loop, on 50 ms steps.

python benchmarks/speed/engine.py [--device cuda] [--number_workers N] [--turns N]

Both run in one process and take turns of a few steps. A shared machine changes its speed within
seconds, and two processes would differ by more than the overhead itself.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

import runner
from runner.runtime.allocator import tune_allocator

STEP_SECONDS = 0.05
STEPS_PER_TURN = 5
BATCH = 8
WARMUP_TURNS = 3


class Convolutions(torch.nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__()
        for in_channels, out_channels in pairwise((2, width, width, width, 2)):
            self.append(torch.nn.ReLU())
            self.append(torch.nn.Conv2d(in_channels, out_channels, 3, padding=1))


class RepeatedSample(torch.utils.data.Dataset[Any]):
    def __init__(self, height: int) -> None:
        self.item = torch.rand(2, height, 64), torch.rand(2, height, 64)

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.item


def width_for(device: str) -> int:
    """Return the model's channels. With few, a GPU's step would need gigabytes of input."""
    return 48 if device == "cpu" else 768


def now(device: str) -> float:
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


def bare_turns(height: int, device: str, workers: int) -> Iterator[float]:
    """Train in a bare loop without logging, and yield each turn's seconds per step."""
    model = Convolutions(width_for(device)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(
        RepeatedSample(height), BATCH, shuffle=True, num_workers=workers, pin_memory=device != "cpu"
    )
    started = now(device)
    for step, (inputs, target) in enumerate(loader, start=1):
        optimizer.zero_grad()
        inputs, target = (each.to(device, non_blocking=True) for each in (inputs, target))
        F.mse_loss(model(inputs), target).backward()
        optimizer.step()
        if step % STEPS_PER_TURN == 0:
            yield (now(device) - started) / STEPS_PER_TURN
            started = now(device)


def calibrate_height(device: str, workers: int) -> int:
    """Find the input height at which a bare step takes 50 ms on this machine."""
    height = 32
    for _ in range(3):
        turns = bare_turns(height, device, workers)
        seconds = statistics.median(next(turns) for _ in range(9))
        height = max(round(height * STEP_SECONDS / seconds), 4)
    return height


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--number_workers", type=int, default=2)
    parser.add_argument("--turns", type=int, default=200)
    options = parser.parse_args()
    device, workers = options.device, options.number_workers
    tune_allocator()  # as the `runner` command does
    height = calibrate_height(device, workers)
    torch.backends.cudnn.benchmark = True  # as in a run
    bare, timings = bare_turns(height, device, workers), []

    class Turns:
        started = now(device)

        def batch_finished(self, step: int, batches: Any, predictions: Any) -> None:
            if step % STEPS_PER_TURN == 0:
                timings.append(((now(device) - self.started) / STEPS_PER_TURN, next(bare)))
                self.started = now(device)

    with tempfile.TemporaryDirectory() as folder:
        runner.run(
            task="generic",
            model=Convolutions,
            model_width=width_for(device),
            loss="MSELoss",
            training_dataset=RepeatedSample,
            training_dataset_height=height,
            validation_dataset=None,
            callback=Turns,
            batch_size=BATCH,
            total_steps=(options.turns + WARMUP_TURNS) * STEPS_PER_TURN,
            number_workers=workers,
            devices="cpu" if device == "cpu" else torch.device(device).index or 0,
            save=folder,
        )
    timings = timings[WARMUP_TURNS:]
    low, median, high = statistics.quantiles([engine / loop - 1 for engine, loop in timings], n=4)
    print(f"a bare step takes {1000 * statistics.median(loop for _, loop in timings):.1f} ms")
    added = 1000 * statistics.median(engine - loop for engine, loop in timings)
    print(f"the engine adds {added:.1f} ms, or {median:.1%}")
    print(f"in half of the turns, {low:.1%} to {high:.1%}")


if __name__ == "__main__":
    main()
