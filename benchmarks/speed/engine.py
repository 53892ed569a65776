"""The engine's own cost: a run with default logging beside a bare loop, on steps of 50 ms.

python benchmarks/speed/engine.py [--device cuda] [--number_workers N] [--turns N]

Both are in one process and take turns of a few steps, since a shared machine changes its pace
within seconds, and two processes differ by more than the cost that is looked for.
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

STEP_SECONDS, STEPS_A_TURN, BATCH, WARMING_TURNS = 0.05, 5, 8, 3


class Convolutions(torch.nn.Sequential):
    def __init__(self) -> None:
        layers = [torch.nn.Conv2d(a, b, 3, padding=1) for a, b in pairwise((2, 48, 48, 48, 2))]
        super().__init__(*(each for layer in layers for each in (torch.nn.ReLU(), layer)))


class Fields(torch.utils.data.Dataset[Any]):
    def __init__(self, height: int) -> None:
        self.item = torch.rand(2, height, 64), torch.rand(2, height, 64)

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.item


def now(device: str) -> float:
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


def bare_turns(height: int, device: str, workers: int) -> Iterator[float]:
    """A step's seconds in each turn. It logs nothing."""
    model = Convolutions().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(Fields(height), BATCH, shuffle=True, num_workers=workers)
    started = now(device)
    for step, (inputs, target) in enumerate(loader, start=1):
        optimizer.zero_grad()
        F.mse_loss(model(inputs.to(device)), target.to(device)).backward()
        optimizer.step()
        if step % STEPS_A_TURN == 0:
            yield (now(device) - started) / STEPS_A_TURN
            started = now(device)


def fitting_height(device: str, workers: int) -> int:
    """Of the inputs for which a bare step takes 50 ms on this machine."""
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
    tune_allocator()  # as the command does
    height = fitting_height(device, workers)
    bare, pairs = bare_turns(height, device, workers), []

    class Turns:
        started = now(device)

        def batch_finished(self, step: int, batches: Any, predictions: Any) -> None:
            if step % STEPS_A_TURN == 0:
                pairs.append(((now(device) - self.started) / STEPS_A_TURN, next(bare)))
                self.started = now(device)

    with tempfile.TemporaryDirectory() as folder:
        runner.run(
            task="generic",
            model=Convolutions,
            loss="MSELoss",
            training_dataset=Fields,
            training_dataset_height=height,
            validation_dataset=None,
            callback=Turns,
            batch_size=BATCH,
            total_steps=(options.turns + WARMING_TURNS) * STEPS_A_TURN,
            number_workers=workers,
            devices="cpu" if device == "cpu" else torch.device(device).index or 0,
            save=folder,
        )
    pairs = pairs[WARMING_TURNS:]
    low, middle, high = statistics.quantiles([ours / its - 1 for ours, its in pairs], n=4)
    print(f"a bare step takes {1000 * statistics.median(its for _, its in pairs):.1f} ms")
    added = 1000 * statistics.median(ours - its for ours, its in pairs)
    print(f"the engine adds {added:.1f} ms, or {middle:.1%}")
    print(f"in half of the turns, {low:.1%} to {high:.1%}")


if __name__ == "__main__":
    main()
