"""A user's plugin, written against release f26cb28. Do not edit it to make a test pass.

Its models are tiny, and its data comes from NumPy alone, so that any machine reaches the same
weights up to rounding. TOY_STOP_AT makes a run stop after that step, as a job scheduler would.
"""

import os
import signal
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import nn

import runner


def note_call(hook):
    with Path("hooks.txt").open("a") as file:
        file.write(f"{hook}\n")


class ToyFlow(nn.Module):
    task = "flow"
    size_multiple = 1

    def __init__(self, width: int = 4):
        super().__init__()
        self.features = nn.Conv2d(6, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, frames):
        features = self.norm(self.features(frames.flatten(1, 2) / 255 - 0.5)).tanh()
        if self.training:  # dropout; nn.Dropout draws other numbers in builds without MKL
            features = features * (torch.rand(features.shape) > 0.2)
        return self.head(features)


class ToyPairs:
    def __init__(self, slot: str = "training_dataset"):
        self.trains = slot == "training_dataset"

    def __len__(self):
        return 8 if self.trains else 3

    def __getitem__(self, index):
        generator = np.random.default_rng([self.trains, index])
        frames = generator.uniform(0, 255, (3, 2, 20, 20)).astype(np.float32)
        return frames, (frames[:2, 0] - frames[:2, 1]) / 100


class ToyClassifier(nn.Module):
    task = "classify"

    def __init__(self, num_classes):
        super().__init__()
        self.fc = nn.Linear(3, num_classes)

    def forward(self, images):
        return self.fc(images.mean((2, 3)))


class ToyColours:
    classes = ("red", "green", "blue")

    def __len__(self):
        return 12

    def __getitem__(self, index):
        image = np.random.default_rng(index).integers(0, 100, (8, 8, 3), dtype=np.uint8)
        image[..., index % 3] += 100
        return image, index % 3


class ToyBoxes:
    classes = ("dark", "light")

    def __len__(self):
        return 8

    def __getitem__(self, index):
        image = np.random.default_rng(index).integers(100, 140, (24, 32, 3), dtype=np.uint8)
        left = 2 * index
        image[5:19, left : left + 14] = 255 * (index % 2)
        return image, np.array([[left, 5, left + 14, 19, index % 2]], np.float32)


class StopAt:
    def logged(self, record):
        if (record.phase, str(record.step)) == ("training", os.environ.get("TOY_STOP_AT")):
            signal.raise_signal(signal.SIGTERM)


class StopSweep:
    """Stops the trial whose rate is TOY_STOP_RATE, after its third step."""

    def logged(self, record):
        is_chosen = str(record.values.get("lr")) == os.environ.get("TOY_STOP_RATE")
        if is_chosen and record.step == 3:
            signal.raise_signal(signal.SIGTERM)


class ToyEstimator(nn.Module):
    """For `runner flow`. With TOY_STOP_AT it is interrupted at that pair."""

    task = "flow"
    size_multiple = 1
    pairs = 0

    def forward(self, frames, start=None):
        self.pairs += bool(frames.any())  # blank frames only measure its memory
        if str(self.pairs) == os.environ.get("TOY_STOP_AT"):
            raise KeyboardInterrupt
        flow = (frames[:, :2, 0] - frames[:, :2, 1]) / 64
        return flow if start is None else flow + start.mean() / 2


class HookedFlow(ToyFlow):
    """This and the classes below have the optional hooks, and note each call in hooks.txt."""

    @staticmethod
    def task_defaults(flags):
        note_call("task_defaults")
        return {"crop_size": (8, 8)}

    @staticmethod
    def bare_facts(flags):
        note_call("bare_facts")
        return {}

    def translate_weights(self, weights):
        note_call("translate_weights")
        return weights


class HookedLoss(nn.Module):
    def training_progressed(self, share):
        note_call("training_progressed")

    def forward(self, output, target, valid):
        return ((output - target).square() * valid[:, None]).mean()


class HookedPairs(ToyPairs):
    def batch_maker(self, device):
        note_call("batch_maker")


class HookedMetric:
    higher_is_better = False

    def update(self, prediction, batch):
        self.error = (prediction - batch.target).abs().mean()

    def compute(self):
        return self.error

    def feedback(self):
        note_call("feedback")
        return {}

    def draw_pictures(self):
        note_call("draw_pictures")
        return {}


class HookedStrategy:
    slots = (runner.Slot("own_optimizer", "optimizer", "Trains the offset.", default="SGD"),)
    slot_defaults: ClassVar = {"own_optimizer_lr": 0.25}

    def set_up(self, setup):
        note_call("set_up")
        self.offset = nn.Linear(1, 1)
        setup.train("offset", self.offset, "own_optimizer")

    def take_step(self, step):
        note_call("take_step")
        step.update(lambda batch: step.forward(batch)[0])
        step.update(lambda batch: {"offset": self.offset.bias.square().sum()}, "own_optimizer")

    def validation_scores(self, models, batch):
        note_call("validation_scores")
        return {"spread": torch.std(models.run(batch).prediction)}

    def publish(self, weights):
        note_call("publish")
        return {}

    def best_among(self):
        note_call("best_among")
