"""Console output: the arguments, progress bars, and a line for each epoch and validation."""

import sys
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from colorama import Fore
from tqdm import tqdm

from runner.callbacks.base import Callback, Pass, Record
from runner.components.signature import REQUIRED
from runner.components.text import to_text
from runner.config.config import Config
from runner.config.slots import slot_of
from runner.console import console, notice
from runner.errors import pluralize
from runner.samples import Batch, Phase

_SECONDS_BETWEEN_PLAIN_LINES = 30
_BAR_FORMAT = "{desc} {n_fmt}/{total_fmt} |{bar}| {elapsed}<{remaining}, {rate_fmt}{postfix}"


def show_arguments(config: Config, phases: tuple[str, ...]) -> None:
    """Print the run's flags, except the default values of components that `phases` do not use."""
    used = {"model", *phases}
    if Phase.TRAINING in phases:  # several training sets are one phase
        used |= {"optimizer", "scheduler", "strategy", "callback"}
        used |= {slot.data_name for slot in config.slots.values() if slot.phase == Phase.TRAINING}
    if not config.options.inference:
        used.add("loss")
    idle = [slot for slot in config.slots.values() if slot.data_name not in used]
    with console.section("Arguments (* differs from the default)", timed=False):
        for flag, setting in config.settings.items():
            if setting.value is REQUIRED or (flag == "metrics" and phases == ("inference",)):
                continue
            line = f"{flag}: {to_text(setting.value)}"
            if setting.changed:
                console.print(f"* {line}", Fore.MAGENTA)
            elif slot_of(flag) not in idle and flag not in config.unstored:
                console.print(f"  {line}")


def format_scores(values: Mapping[str, float]) -> str:
    return ", ".join(f"{label} {format_value(label, value)}" for label, value in values.items())


def format_value(label: str, value: float) -> str:
    if label == "load":
        return f"{value * 1000:.0f} ms"
    if label.partition("/")[0] == "lr" or not 1e-3 <= abs(value) < 1e6:
        return f"{value:.3g}"
    return f"{value:.4f}"


class Screen(Callback):
    """Shows progress: bars on a terminal, and an occasional plain line in a pipe or a log."""

    def __init__(self, names_step: bool = False) -> None:
        self._names_step = names_step
        # They last for an epoch, which validations may split into several passes.
        self._sums: dict[str, float] = {}
        self._counts: Counter[str] = Counter()
        self._summed_epoch = 0

    def pass_started(self, current: Pass) -> None:
        self._pass = current
        self._title = current.phase.capitalize()
        if current.phase == Phase.TRAINING:
            self._title = f"Epoch {current.epoch}/{current.last_epoch}"
            if current.epoch != self._summed_epoch:
                self._sums, self._counts, self._summed_epoch = {}, Counter(), current.epoch
        self._done = current.batches_done
        self._latest = ""
        self._last_line = time.monotonic()
        self._bar = tqdm(
            desc=self._title,
            total=current.batches or None,
            initial=current.batches_done,
            unit="batch",
            bar_format=_BAR_FORMAT,
            dynamic_ncols=True,
            leave=False,
            disable=not sys.stderr.isatty(),
        )

    def batch_finished(self, step: int, batches: list[Batch], predictions: list[Any]) -> None:
        self._done += 1
        self._bar.update()
        if self._bar.disable and time.monotonic() > self._last_line + _SECONDS_BETWEEN_PLAIN_LINES:
            self._last_line = time.monotonic()
            latest = f": {self._latest}" if self._latest else ""
            notice(f"{self._title}, batch {self._done}/{self._pass.batches or '?'}{latest}")

    def pass_finished(self) -> None:
        self._bar.close()

    def logged(self, record: Record) -> None:
        if record.phase != Phase.TRAINING:
            scores = {label: value for label, value in record.values.items() if label != "load"}
            when = f" at epoch {record.epoch}" if record.phase != Phase.INFERENCE else ""
            if when and self._names_step:
                when += f", step {record.step}"
            line = f"{self._title}{when}, {pluralize(record.samples, 'sample')}"
            notice(f"{line}: {format_scores(scores)}" if scores else line)
            return
        for label, column in record.series.items():
            self._sums[label] = self._sums.get(label, 0) + sum(column)
            self._counts[label] += len(column)
        self._rates = {label: record.series[label][-1] for label in record.rates}
        self._latest = format_scores(record.values) + _gpu_memory()
        self._bar.set_postfix_str(self._latest, refresh=False)

    def epoch_finished(self, epoch: int, seconds: float) -> None:
        if self._sums:
            means = {label: total / self._counts[label] for label, total in self._sums.items()}
            scores = format_scores(means | self._rates)
            notice(f"{self._title}: {scores}{_gpu_memory()}; {seconds:.1f} s")


def _gpu_memory() -> str:
    if not torch.cuda.is_initialized():
        return ""
    return f", GPU {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
