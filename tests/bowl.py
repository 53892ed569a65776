"""A plugin whose runs take no time, and score the squared distance of (x, y) from (3, 0.2)."""

import os
import time
from pathlib import Path

import torch
from torch import nn

from runner import UserError, warn
from runner.callbacks.plots import Plots

Plots.close = lambda self: None  # it takes longer than a whole trial
NOTES = Path("notes.txt").open("a")  # noqa: SIM115 (Python's exit has to flush it)


class Bowl(nn.Module):
    def __init__(self, x: float = 1.0, y: float = 1.0, failure: str = "", width: int = 4):
        super().__init__()
        self.x, self.y, self.failure = x, y, failure
        self.unused = nn.Parameter(torch.zeros(()))
        self.steps = 0
        assert not Path("unbuildable").exists()
        NOTES.write(f"{x} {y}\n")

    def forward(self, inputs):
        if self.training:
            self.steps += 1
            with Path("steps.txt").open("a") as steps:
                steps.write(f"{self.x} {self.y} {os.getpid()}\n")
            while Path(f"hold-{self.x}-{self.y}").exists():
                time.sleep(0.01)
        if self.failure == "refusal":
            raise UserError("=1+1 is refused")
        if self.failure == "warning":
            warn("the bowl is cracked")
        if self.failure == "exit":
            os._exit(7)
        if self.failure == "signal":
            os.kill(os.getpid(), 9)
        suffix = "-later" if self.steps > 1 else ""
        if Path(f"fail-{self.x}-{self.y}{suffix}").exists():
            raise ZeroDivisionError("made to fail")
        cost = (self.x - 3) ** 2 + (self.y - 0.2) ** 2
        return inputs + cost + 0 * self.unused


class Flat(Bowl):
    def __init__(self, depth: int = 1):
        super().__init__(depth, 0.2)


class Zeros:
    def __init__(self, length: int = 1):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.zeros(1), torch.zeros(1)


class Height:
    higher_is_better = True

    def update(self, prediction, target):
        self.height = prediction.mean()

    def compute(self):
        return self.height
