"""Console output: the arguments, progress bars, and a line for each epoch and validation."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from colorama import Fore, Style

from runner.callbacks.base import Callback, Pass, Record, RunInfo
from runner.components.signature import REQUIRED
from runner.components.text import to_text, to_words
from runner.config.config import FALLBACK, Config, Setting
from runner.config.slots import slot_of
from runner.console import console, notice, section_width
from runner.errors import pluralize
from runner.progress import ProgressBar
from runner.samples import Batch, Phase

_WIDTH_IN_PIPE = 100


def show_arguments(config: Config, phases: tuple[str, ...]) -> None:
    """Print the flags that differ from their defaults, or under --verbose all that are in use."""
    settings = _settings_in_use(config, phases)
    if config.options.verbose:
        with console.section("Arguments (* differs from the default)", timed=False):
            for flag, setting in settings.items():
                mark, colour = ("*", Fore.MAGENTA) if setting.changed else (" ", "")
                console.print(f"{mark} {flag}: {to_text(setting.value)}", colour)
        return
    # A fallback dataset has had a notice of its own.
    changed = {f: s.value for f, s in settings.items() if s.changed and s.source != FALLBACK}
    with console.section("Arguments", timed=False):
        for line in _fill([_as_typed(*each) for each in changed.items()]):
            console.print(line, Fore.MAGENTA)
        defaults = pluralize(len(settings) - len(changed), "flag")
        console.print(f"{defaults} at their defaults; --verbose shows them", Style.DIM)


def _settings_in_use(config: Config, phases: tuple[str, ...]) -> dict[str, Setting]:
    """Return the run's settings, except the defaults of components that `phases` do not use."""
    used = {"model", *phases}
    if Phase.TRAINING in phases:  # several training sets are one phase
        used |= {"optimizer", "scheduler", "strategy", "callback"}
        used |= {slot.data_name for slot in config.slots.values() if slot.phase == Phase.TRAINING}
    if not config.options.inference:
        used.add("loss")
    idle = [slot for slot in config.slots.values() if slot.data_name not in used]
    return {
        flag: setting
        for flag, setting in config.settings.items()
        if not (setting.value is REQUIRED or (flag == "metrics" and phases == ("inference",)))
        and (setting.changed or (slot_of(flag) not in idle and flag not in config.unstored))
    }


def _as_typed(flag: str, value: Any) -> str:
    return shlex.join([f"--{flag}", *([] if value is True else to_words(value))])


def _fill(items: list[str]) -> list[str]:
    """Join items into lines that fit the screen, without breaking an item."""
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) < (section_width() or _WIDTH_IN_PIPE):
            lines[-1] += f" {item}"
        else:
            lines.append(item)
    return lines


def format_scores(values: Mapping[str, float]) -> str:
    return ", ".join(f"{label} {format_value(label, value)}" for label, value in values.items())


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Align rows of a label, values and a remark. The values are set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([label.ljust(widths[0]), *map(str.rjust, values, widths[1:]), remark]).rstrip()
        for label, *values, remark in rows
    ]


def format_value(label: str, value: float) -> str:
    if label == "load":
        return f"{value * 1000:.0f} ms"
    if label.partition("/")[0] == "lr" or not 1e-3 <= abs(value) < 1e6:
        return f"{value:.3g}"
    return f"{value:.4f}"


class Screen(Callback):
    """Shows a progress bar for each pass, and a line for each epoch and validation."""

    def __init__(self) -> None:
        # They last for an epoch, which validations may split into several passes.
        self._sums: dict[str, float] = {}
        self._counts: Counter[str] = Counter()
        self._epoch, self._seconds = 0, 0.0
        #: Whether the stage has ended within an epoch, whose line is still to be printed.
        self._has_ended_early = False

    def run_started(self, run: RunInfo) -> None:
        self._run = run

    def pass_started(self, current: Pass) -> None:
        self._show_short_epoch()
        self._pass, self._done = current, current.batches_done
        self._title = current.phase.capitalize()
        if current.phase == Phase.TRAINING:
            self._title = f"Epoch {current.epoch}/{current.last_epoch}"
            if current.epoch != self._epoch:
                self._sums, self._counts = {}, Counter()
                self._epoch, self._seconds = current.epoch, 0
                self._note = ", since the resume" if current.batches_done else ""
        self._bar = ProgressBar(self._title, current.batches, current.batches_done, "batch")

    def batch_finished(self, step: int, batches: list[Batch], predictions: list[Any]) -> None:
        self._done += 1
        self._bar.advance()

    def pass_finished(self) -> None:
        self._bar.close()
        is_training = self._pass.phase == Phase.TRAINING
        self._has_ended_early = is_training and self._done == self._pass.batches

    def saving(self) -> None:
        self._show_short_epoch()

    def _show_short_epoch(self) -> None:
        if self._has_ended_early:
            self.epoch_finished(self._epoch, self._seconds)

    def logged(self, record: Record) -> None:
        if record.phase != Phase.TRAINING:
            scores = {label: value for label, value in record.values.items() if label != "load"}
            when = f" at epoch {record.epoch}" if record.phase != Phase.INFERENCE else ""
            if when and self._run.flags.get("validation_steps"):
                when += f", step {record.step}"
            line = f"{self._title}{when}, {pluralize(record.samples, 'sample')}"
            line += f": {format_scores(scores)}" if scores else ""
            console.print(line, is_result=self._run.phases == (Phase.INFERENCE,))
            return
        for label, column in record.series.items():
            self._sums[label] = self._sums.get(label, 0) + sum(column)
            self._counts[label] += len(column)
        self._seconds += record.seconds
        self._rates = {label: record.series[label][-1] for label in record.rates}
        self._bar.set_status(format_scores(record.values) + _gpu_memory())

    def epoch_finished(self, epoch: int, seconds: float) -> None:
        self._has_ended_early = False
        if self._sums:
            means = {label: total / self._counts[label] for label, total in self._sums.items()}
            scores = format_scores(means | self._rates)
            notice(f"{self._title}{self._note}: {scores}{_gpu_memory()}; {seconds:.1f} s")


def _gpu_memory() -> str:
    if not torch.cuda.is_initialized():
        return ""
    return f", GPU {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
