"""`--help`, for the classes that the other flags choose."""

import shutil
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from runner.cli.commands import BUILT_IN
from runner.cli.signatures import CommandSignature
from runner.components import lookup
from runner.components.registry import components
from runner.components.signature import REQUIRED, Parameter, parameters_of, summary_of
from runner.components.text import to_text
from runner.components.values import BOOL
from runner.config.config import Config, Layer
from runner.config.files import with_config_files
from runner.config.options import ALIASES, GROUPS
from runner.config.stages import resolve_stages

_INTRODUCTION = """\
usage: runner [--flag [VALUE ...]] ...
       runner COMMAND ...

Train, validate and run PyTorch models. Each parameter of a chosen class is a flag:
`runner --model NAME --help` shows those of NAME.

  runner --model FlowNet2 --loss L1Loss --optimizer Adam --optimizer_lr 1e-4
  runner --inference --save_flow --resume work/FlowNet2_checkpoint.pth.tar
"""
_HELP_COLUMN = 32


def show_help(layers: Sequence[Layer]) -> None:
    config = resolve_stages(with_config_files(layers))[0].config
    _print(_INTRODUCTION, _sections(config))


def show_command_help(command: CommandSignature) -> None:
    words = [(p.name.upper(), p.help) for p in (*command.words, command.rest) if p]
    flags = [_describe(flag, parameter) for flag, parameter in command.flags.items()]
    _print(f"{command.usage}\n", [(summary_of(command.function), words + flags)])


def _print(introduction: str, sections: Iterable[tuple[str, list[tuple[str, str]]]]) -> None:
    width = max(60, min(shutil.get_terminal_size().columns - 1, 110))
    lines = [introduction]
    for title, entries in sections:
        lines += textwrap.wrap(title, width)
        for usage, description in entries:
            lines += _entry(usage, description, width)
        lines.append("")
    print("\n".join(lines), end="")


def _sections(config: Config) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    commands = [(name, summary) for name, (_, summary) in BUILT_IN.items()]
    commands += [(lookup.name_for(c, None), summary_of(c.factory)) for c in components("command")]
    yield "Commands, each with its own --help", commands
    yield "About runner", [("-h, --help", "Show this help."), ("--version", "Show the version.")]
    for group in GROUPS:
        yield summary_of(group), _flags(config, parameters_of(group))
    task_flags = [flag for flag in parameters_of(config.task_class) if flag in config.settings]
    yield f"Task {config['task']}: {summary_of(config.task_class)}", _flags(config, task_flags)
    for slot in config.slots.values():
        factory = config.factories[slot.name]
        title = f"{slot.name.replace('_', ' ').capitalize()} {config[slot.name] or 'none'}"
        summary = summary_of(factory) if factory else ""
        names = lookup.names(slot.kind, config["task"])
        losses_of_torch = {c.name for c in components("loss") if c.is_stand_in} - {
            config[slot.name]
        }
        own_names = {c.name for c in components(slot.kind) if not c.is_stand_in}
        shown = [name for name in names if name in own_names or name not in losses_of_torch]
        shown += ["those of torch.nn"] * (shown != names) + ["none"] * slot.may_be_empty
        default = config.settings[slot.name].parameter.default
        more = f" --{slot.base}2, 3 and so on add more." * slot.repeatable
        choice = (
            f"--{slot.name} NAME",
            f"{slot.help} One of {', '.join(shown) or 'your own'}.{more} (default: {default})",
        )
        own = [flag for flag in config.slot_settings(slot.name) if flag != slot.name]
        yield f"{title}: {summary}" if summary else title, [choice, *_flags(config, own)]


def _flags(config: Config, flags: Iterable[str]) -> list[tuple[str, str]]:
    return [_describe(flag, config.settings[flag].parameter) for flag in flags]


def _describe(flag: str, parameter: Parameter) -> tuple[str, str]:
    assert parameter.type
    usage = ", ".join([f"--{flag}", *(alias for alias in ALIASES if ALIASES[alias] == flag)])
    default = parameter.default
    if parameter.type is BOOL and default is False:
        return usage, parameter.help
    metavar = parameter.type.metavar
    usage += f" [{metavar}]" if parameter.type.is_switch else f" {metavar}"
    ending = (
        "(required)" if default is REQUIRED else f"(default: {to_text(default)})" * (default != ())
    )
    return usage, f"{parameter.help} {ending}".strip()


def _entry(usage: str, description: str, width: int) -> list[str]:
    margin = " " * _HELP_COLUMN
    head = f"  {usage}  ".ljust(_HELP_COLUMN)
    body = textwrap.wrap(description, width - _HELP_COLUMN, break_on_hyphens=False)
    if len(head) > _HELP_COLUMN or not body:
        return [head.rstrip(), *(margin + line for line in body)]
    return [head + body[0], *(margin + line for line in body[1:])]
