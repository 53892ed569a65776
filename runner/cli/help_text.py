"""Formatting `--help` text."""

import shutil
import textwrap
from collections.abc import Iterable

from runner.components.signature import REQUIRED, Parameter
from runner.components.text import to_text, to_words
from runner.components.values import BOOL
from runner.config.options import ALIASES
from runner.console import show_text

#: A title, and under it each flag or word with its description.
Section = tuple[str, list[tuple[str, str]]]

INTRODUCTION = """\
usage: runner [--flag [VALUE ...]] ...
       runner COMMAND ...

Train, validate and run PyTorch models. Each parameter of a chosen class is a flag:
`runner --model NAME --help` shows those of NAME.

  runner --model FlowNet2 --loss L1Loss --optimizer Adam --optimizer_lr 1e-4
  runner --inference --save_flow --resume work/FlowNet2_checkpoint.pth.tar
"""
_HELP_COLUMN = 32


def print_help(introduction: str, sections: Iterable[Section]) -> None:
    width = max(60, min(shutil.get_terminal_size().columns - 1, 110))
    lines = [introduction]
    for title, entries in sections:
        lines += textwrap.wrap(title, width)
        for usage, description in entries:
            lines += _entry(usage, description, width)
        lines.append("")
    show_text("\n".join(lines))


def about_runner(commands: list[tuple[str, str]]) -> list[Section]:
    flags = [("-h, --help", "Show this help."), ("--version", "Show the version.")]
    return [("Commands, each with its own --help", commands), ("About runner", flags)]


def describe(flag: str, parameter: Parameter) -> tuple[str, str]:
    """Return a flag's two columns in the help: its usage, and its description and default."""
    usage = ", ".join([f"--{flag}", *(alias for alias in ALIASES if ALIASES[alias] == flag)])
    default = parameter.default
    if parameter.type is BOOL and default is False:
        return usage, parameter.help
    if parameter.type is None:  # It takes a class or a function.
        return f"{usage} NAME", parameter.help
    metavar = parameter.type.metavar
    usage += f" [{metavar}]" if parameter.type.is_switch else f" {metavar}"
    if parameter.is_from_run:
        return usage, f"{parameter.help} (default: the run's)".strip()
    if not to_words(default) or (default is REQUIRED and parameter.may_omit):
        return usage, parameter.help
    ending = "(required)" if default is REQUIRED else f"(default: {to_text(default)})"
    return usage, f"{parameter.help} {ending}".strip()


def _entry(usage: str, description: str, width: int) -> list[str]:
    margin = " " * _HELP_COLUMN
    head = f"  {usage}  ".ljust(_HELP_COLUMN)
    body = textwrap.wrap(description, width - _HELP_COLUMN, break_on_hyphens=False)
    if len(head) > _HELP_COLUMN or not body:
        return [head.rstrip(), *(margin + line for line in body)]
    return [head + body[0], *(margin + line for line in body[1:])]
