"""Validation and inference: one pass over a dataset, without gradients."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from runner.callbacks.base import Callbacks, Pass, Record
from runner.engine.assembly import Parts
from runner.engine.feed import Feed
from runner.engine.randomness import random_state, restore_random_state
from runner.engine.signals import StopRequest
from runner.engine.state import Progress
from runner.engine.window import Window
from runner.errors import RunStopped
from runner.task import Writer

Item = TypeVar("Item")


@dataclass
class Scorer:
    parts: Parts
    callbacks: Callbacks
    stop: StopRequest

    def validate(self, progress: Progress) -> None:
        """Score the validation set and run the inference set, as far as the run has them."""
        # Training goes on alike however often it is validated.
        randomness = random_state(self.parts.devices.gpus)
        try:
            scores = {
                phase: self._run_pass(self.parts.feeds[phase], progress)
                for phase in ("validation", "inference")
                if phase in self.parts.feeds
            }
        finally:
            restore_random_state(randomness, self.parts.devices.gpus)
        if not scores:
            return
        progress.last = next(iter(scores.values()))
        if "validation" in scores and self._beats(progress.last, progress.best):
            progress.best = progress.last
        self.callbacks.scored(progress.last, progress.best)

    @torch.no_grad()
    def _run_pass(self, feed: Feed, progress: Progress) -> dict[str, Any]:
        self.parts.network.module.eval()
        metrics, window = self.parts.task.metrics(), Window()
        writer = _writer(self.parts, progress.epoch) if feed.phase == "inference" else None
        current = Pass(feed.phase, progress.epoch, progress.step, feed.samples, feed.batch_size)
        with self.callbacks.during(current), ExitStack() as closing:
            if writer:
                closing.callback(writer.close)
            for load_time, batches in timed(feed.batches()):
                if self.stop.signal_number:
                    raise RunStopped(f"stopped during {feed.phase}", 128 + self.stop.signal_number)
                predictions = []
                for batch in batches:
                    losses, prediction = self.parts.network(batch)
                    window.add(losses | {"load": load_time}, [batch])
                    for metric in metrics.values() if batch.target is not None else ():
                        metric.update(prediction, batch)
                    if writer:
                        writer.write(prediction, batch)
                    predictions.append(prediction)
                self.callbacks.batch_finished(progress.step, batches, predictions)

        means, series, speed = window.summary(window.series())
        scores = {name: metric.compute() for name, metric in metrics.items()}
        values = {name: score for name, score in scores.items() if score is not None}
        values |= {label: mean for label, mean in means.items() if label not in scores}
        self.callbacks.logged(
            Record(feed.phase, progress.epoch, progress.step, values, series, speed)
        )
        return {
            "metrics": {label: value for label, value in values.items() if label != "load"},
            "samples": feed.samples,
            "epoch": progress.epoch,
            "step": progress.step,
        }

    def _beats(self, new: dict[str, Any], best: dict[str, Any]) -> bool:
        metrics = self.parts.task.metrics()
        name = next(iter(metrics or new["metrics"]), None)  # without a metric, the loss decides
        sign = -1 if name in metrics and metrics[name].higher_is_better else 1
        to_beat = sign * best.get("metrics", {}).get(name, sign * math.inf)
        return bool(sign * new["metrics"].get(name, math.nan) < to_beat)


def output_folders(parts: Parts, epoch: int) -> list[Path]:
    writer = _writer(parts, epoch)
    return writer.folders if writer else []


def _writer(parts: Parts, epoch: int) -> Writer | None:
    if "inference" not in parts.feeds:
        return None
    options = parts.config.options
    stem = parts.folder.output_stem(options.name, epoch)
    rendering = options.render_validation and not options.inference
    return parts.task.writer(stem, parts.feeds["inference"].dataset, rendering)


def timed(items: Iterable[Item]) -> Iterator[tuple[float, Item]]:
    """Each item with the seconds that were spent waiting for it."""
    start = time.perf_counter()
    for item in items:
        yield time.perf_counter() - start, item
        start = time.perf_counter()
