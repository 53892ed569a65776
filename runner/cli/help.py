"""`--help`, for the classes that the other flags choose."""

import shutil
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from runner.components.registry import registered
from runner.components.signature import REQUIRED, parameters_of, summary_of
from runner.components.text import to_text
from runner.components.values import BOOL
from runner.config.config import Config, Layer
from runner.config.files import with_config_files
from runner.config.options import ALIASES, GROUPS
from runner.config.stages import resolve_stages

_INTRODUCTION = """\
usage: runner [--flag [VALUE ...]] ...
       runner inspect CHECKPOINT

Train, validate and run PyTorch models. Each parameter of a chosen class is a flag:
`runner --model NAME --help` shows those of NAME.

  runner --model FlowNet2 --loss L1Loss --optimizer Adam --optimizer_lr 1e-4
  runner --inference --save_flow --resume work/FlowNet2_checkpoint.pth.tar
"""
_HELP_COLUMN = 32


def show_help(layers: Sequence[Layer]) -> None:
    config = resolve_stages(with_config_files(layers))[0].config
    width = max(60, min(shutil.get_terminal_size().columns - 1, 110))
    lines = [_INTRODUCTION]
    for title, entries in _sections(config):
        lines += textwrap.wrap(title, width)
        for usage, description in entries:
            lines += _entry(usage, description, width)
        lines.append("")
    print("\n".join(lines), end="")


def _sections(config: Config) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    yield "About runner", [("-h, --help", "Show this help."), ("--version", "Show the version.")]
    for group in GROUPS:
        yield summary_of(group), _flags(config, parameters_of(group))
    task_flags = [flag for flag in parameters_of(config.task_class) if flag in config.settings]
    yield f"Task {config['task']}: {summary_of(config.task_class)}", _flags(config, task_flags)
    for slot in config.slots.values():
        factory = config.factories[slot.name]
        title = f"{slot.name.replace('_', ' ').capitalize()} {config[slot.name] or 'none'}"
        summary = summary_of(factory) if factory else ""
        names = ", ".join(sorted(registered(slot.kind)))
        default = config.settings[slot.name].parameter.default
        names += ", none" * slot.may_be_empty
        more = f" --{slot.base}2, 3 and so on add more." * slot.repeatable
        choice = (f"--{slot.name} NAME", f"{slot.help} One of {names}.{more} (default: {default})")
        own = [flag for flag in config.slot_settings(slot.name) if flag != slot.name]
        yield f"{title}: {summary}" if summary else title, [choice, *_flags(config, own)]


def _flags(config: Config, flags: Iterable[str]) -> list[tuple[str, str]]:
    entries = []
    for flag in flags:
        parameter = config.settings[flag].parameter
        assert parameter.type
        usage = ", ".join([f"--{flag}", *(alias for alias in ALIASES if ALIASES[alias] == flag)])
        default = parameter.default
        if parameter.type is BOOL and default is False:
            entries.append((usage, parameter.help))
            continue
        metavar = parameter.type.metavar
        usage += f" [{metavar}]" if parameter.type.is_switch else f" {metavar}"
        ending = (
            "(required)"
            if default is REQUIRED
            else f"(default: {to_text(default)})" * (default != ())
        )
        entries.append((usage, f"{parameter.help} {ending}".strip()))
    return entries


def _entry(usage: str, description: str, width: int) -> list[str]:
    margin = " " * _HELP_COLUMN
    head = f"  {usage}  ".ljust(_HELP_COLUMN)
    body = textwrap.wrap(description, width - _HELP_COLUMN, break_on_hyphens=False)
    if len(head) > _HELP_COLUMN or not body:
        return [head.rstrip(), *(margin + line for line in body)]
    return [head + body[0], *(margin + line for line in body[1:])]
