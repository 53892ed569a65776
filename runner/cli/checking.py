"""`runner check`: try the model, loss and datasets that are named, and say what to mend."""

import textwrap
from collections.abc import Mapping, Sequence
from functools import partial

from colorama import Fore
from torch import nn

from runner.checks.base import Check, Verdict, verdicts
from runner.checks.dataset import DatasetChecks
from runner.checks.loss import LossChecks
from runner.checks.model import ModelChecks
from runner.cli.arguments import dataset_flags_in_full, split_command
from runner.config.config import COMMAND_LINE, FALLBACK, Config, Layer
from runner.config.files import with_config_files
from runner.config.instantiate import args_namespace, build, build_task
from runner.config.resolve import find_task
from runner.config.stages import resolve_stages
from runner.console import console, room_in_section, show_text
from runner.data.datasets import build_dataset, needs_labels
from runner.errors import RunStopped, UserError
from runner.model.loading import new_model
from runner.runtime.devices import Devices
from runner.samples import Sample
from runner.task import Task

_USAGE = "usage: runner check [--model NAME] [--loss NAME] [--dataset NAME] [their flags ...]"
_HELP = """\
Try components for a few seconds on the CPU, and say what is wrong and how to mend it. It takes a
run's flags and --config; --dataset is short for --training_dataset. A failure exits with 1."""
_COLOURS = {"ok": Fore.GREEN, "FAILED": Fore.RED, "skipped": Fore.YELLOW}


def check(arguments: Sequence[str]) -> None:
    words, flags = split_command(arguments)
    if "help" in flags:
        show_text(f"{_USAGE}\n\n{_HELP}\n")
        return
    if words:
        raise UserError(_USAGE)
    layers = with_config_files([Layer(COMMAND_LINE, dataset_flags_in_full(flags))])
    config = resolve_stages(layers)[0].config
    named = [slot for slot in config.slots if config[slot] and not config.left_alone(slot)]
    if "model" not in named:
        small = Layer(FALLBACK, find_task(layers).trial_defaults)
        config = resolve_stages([small, *layers])[0].config
    failures = _check(config, named)
    if failures:
        count = f"{len(failures)} check{'s' * (len(failures) > 1)} failed"
        raise RunStopped(f"{count}: {'; '.join(failures)}")
    console.say("Every check that could be made has passed", Fore.GREEN)


def _check(config: Config, named: list[str]) -> list[str]:
    task, failures = build_task(config), []
    datasets = [slot for slot in config.slots_of_kind("dataset") if slot.name in named]
    if not (datasets or {"model", "loss"} & {*named}):
        raise UserError(_USAGE)
    samples = {
        size: [task.prepare(item, "validation") for item in items]
        for size, items in task.trial_items().items()
    }
    if not (samples or datasets):
        raise UserError(f"--task {config['task']} has no data of its own; name some with --dataset")
    for slot in datasets:
        make = partial(build_dataset, config, task, slot, Devices())
        checks = DatasetChecks(make, task, slot.phase, needs_labels(config, slot))
        failures += _report(config, slot.name, checks.all())
        if checks.samples and not samples:
            samples = {config[slot.name]: list(checks.samples.values())[:3]}
    if samples:
        failures += _check_network(config, task, named, samples)
    return failures


def _check_network(
    config: Config, task: Task, named: list[str], samples: Mapping[str, Sequence[Sample]]
) -> list[str]:
    failures: list[str] = []

    def build_model(half: bool = False) -> nn.Module:
        args = args_namespace(config, Devices())
        args.fp16 = half
        return new_model(config, Devices(), args=args)

    if "model" in named:
        failures += _report(config, "model", ModelChecks(build_model, task, samples).all())
    if "loss" in named and not failures:  # which would only repeat the model's
        checks = LossChecks(partial(build, config, "loss"), build_model, task, samples)
        failures += _report(config, "loss", checks.all())
    return failures


def _report(config: Config, slot: str, checks: Sequence[Check]) -> list[str]:
    failures = []
    with console.section(f"--{slot} {config[slot]}, for --task {config['task']}", timed=False):
        for verdict in verdicts(checks):
            _show(verdict)
            failures += [f"{verdict.title} of {config[slot]}"] * (verdict.outcome == "FAILED")
    return failures


def _show(verdict: Verdict) -> None:
    line = f"{verdict.outcome:<8} {verdict.title}" + f": {verdict.text}" * bool(verdict.text)
    lines = [line]
    if width := room_in_section():
        lines = textwrap.wrap(line, width, subsequent_indent=" " * 9, break_on_hyphens=False)
    for text in lines:
        console.say(text, _COLOURS[verdict.outcome])
