"""Components and plugin source code that several test files use."""

import torch
from torch import nn


class Pointwise(nn.Conv2d):
    size_multiple = 1

    def __init__(self):
        super().__init__(6, 2, 1)

    def forward(self, frames):
        return super().forward(frames.flatten(1, 2) / 255) + torch.compiler.is_compiling()


NET = """
from torch import nn

class Net(nn.Module):
    '''One layer.'''
    size_multiple = 1

    def __init__(self, kernel: int = 1):
        super().__init__()
        self.conv = nn.Conv2d(6, 2, kernel, padding="same")

    def forward(self, frames):
        return self.conv(frames.flatten(1, 2) / 255)
"""
EVERYTHING = f"""{NET}
import pathlib, torch

class Pairs:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return 255 * torch.rand(3, 2, 8, 8), torch.ones(2, 8, 8)

class Squares(nn.Module):
    def forward(self, flow, target):
        return (flow - target).square().mean()

class Descent(torch.optim.SGD): ...

class Halving(torch.optim.lr_scheduler.ExponentialLR):
    def __init__(self, optimizer):
        super().__init__(optimizer, 0.5)

class Count:
    seen = 0

    def update(self, output, labels):
        self.seen += labels.shape[0]

    def merge(self, other):
        self.seen += other.seen

    def compute(self):
        return self.seen

class Note:
    def epoch_finished(self, epoch, seconds):
        pathlib.Path(f"epoch{{epoch}}").touch()
"""


COMMANDS = '''
from pathlib import Path
from typing import Literal

import runner
from support import Constant

class Mine(Constant):
    """Stands still.

    At length.
    """
    def __init__(self, pace: Literal["slow", "fast"] = "slow"):
        super().__init__()

@runner.register(kind="command")
def count(first: int, *files: Path, top: int = 3, quiet: bool = False):
    """Count things.

    Args:
        files: Where to look.
        top: How many.
    """
    print(repr((first, files, top, quiet)))
    return top

@runner.register(kind="command")
def train(name: str, **flags):
    runner.run(**{"save": name, **flags})
'''
