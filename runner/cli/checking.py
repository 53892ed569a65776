"""`runner check`: test the named model, loss and datasets, and say what to fix."""

import textwrap
from collections.abc import Iterable, Sequence

from colorama import Fore
from torch import nn

from runner.checks.base import Check
from runner.checks.dataset import DatasetChecks
from runner.checks.loss import LossChecks
from runner.checks.model import ModelChecks
from runner.cli.arguments import dataset_flags_in_full, split_command
from runner.config.config import COMMAND_LINE, FALLBACK, Config, Layer
from runner.config.files import with_config_files
from runner.config.instantiate import args_namespace, build, build_task
from runner.config.stages import resolve_stages
from runner.console import console, section_width, show_text
from runner.errors import RunStopped, UserError, pluralize
from runner.model.loading import new_model
from runner.runtime.devices import Devices

_USAGE = "usage: runner check [--model NAME] [--loss NAME] [--dataset NAME] [their flags ...]"
_HELP = """\
Try components for a few seconds on the CPU, and say what is wrong and how to fix it. It takes a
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
    named = [slot for slot in config.slots if config[slot] and not config.is_unset(slot)]
    if "model" not in named:
        small = Layer(FALLBACK, config.task_class.trial_defaults)
        config = resolve_stages([small, *layers])[0].config
    if failures := _check_components(config, named):
        raise RunStopped(f"{pluralize(len(failures), 'check')} failed: {'; '.join(failures)}")
    console.print("Every check that could be made has passed", Fore.GREEN)


def _check_components(config: Config, named: list[str]) -> list[str]:
    """Check the components in the named slots, and return the titles of the failed checks."""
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
        checks = DatasetChecks(config, task, slot)
        failures += _run_checks(config, slot.name, checks)
        if checks.samples and not samples:
            samples = {config[slot.name]: list(checks.samples.values())[:3]}

    def build_model(half: bool = False) -> nn.Module:
        args = args_namespace(config, Devices())
        args.fp16 = half
        return new_model(config, Devices(), args=args)

    model_failures = []
    if samples and "model" in named:
        model_failures = _run_checks(config, "model", ModelChecks(build_model, task, samples))
    if samples and "loss" in named and not model_failures:  # a broken model would fail these too
        loss_checks = LossChecks(lambda: (build(config, "loss"), build_model()), task, samples)
        failures += _run_checks(config, "loss", loss_checks)
    return failures + model_failures


def _run_checks(config: Config, slot: str, checks: Iterable[Check]) -> list[str]:
    failures = []
    with console.section(f"--{slot} {config[slot]}, for --task {config['task']}", timed=False):
        for each in checks:
            outcome, text = each.run()
            lines = [f"{outcome:<8} {each.title}: {text}".removesuffix(": ")]
            if width := section_width():
                lines = textwrap.wrap(
                    lines[0], width, subsequent_indent=" " * 9, break_on_hyphens=False
                )
            for line in lines:
                console.print(line, _COLOURS[outcome])
            if outcome == "FAILED":
                failures.append(f"{each.title} of {config[slot]}")
                if each.is_fatal:
                    break
    return failures
