"""Choosing the samples that the task draws during training and validation."""

from typing import Any

import numpy as np

from runner.callbacks.base import Callback, Pass
from runner.samples import Batch, Phase
from runner.task import Task

_PREVIEW_COUNT = 4


class Previews(Callback):
    """Has the task draw a few samples of each pass, and sends the images to the `receiver`.

    A training sample is drawn at the start of the run, and then every `every` epochs.
    """

    def __init__(self, task: Task, every: int, receiver: Callback) -> None:
        self._task, self._every, self._receiver = task, every, receiver

    def pass_started(self, current: Pass) -> None:
        self._phase = current.phase
        self._seen = 0
        # The positions of the samples to draw. They are spread out, as neighbours look alike.
        self._positions: list[int] = []
        if current.phase == Phase.TRAINING:
            is_due = (current.epoch - 1) % self._every == 0
            if (is_due and not current.batches_done) or not current.step:
                self._positions = [0]
        elif current.phase != Phase.INFERENCE:
            spread = np.linspace(0, current.samples - 1, _PREVIEW_COUNT).round()
            self._positions = sorted(set(spread.astype(int).tolist()))

    def batch_finished(self, step: int, batches: list[Batch], predictions: list[Any]) -> None:
        for batch, prediction in zip(batches, predictions, strict=True):
            for number, position in enumerate(self._positions):
                if 0 <= (row := position - self._seen) < len(batch):
                    for name, image in self._task.pictures(prediction, batch, row).items():
                        title = f"{self._phase} sample {number}/{name}"
                        self._receiver.image_logged(self._phase, step, title, image)
            self._seen += len(batch)
