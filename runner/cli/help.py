"""`--help` beside other flags, which also lists the flags of the chosen components."""

from collections.abc import Iterable, Iterator, Sequence

from runner.cli.commands import SUMMARIES
from runner.cli.help_text import INTRODUCTION, Section, about_runner, describe, print_help
from runner.components import lookup
from runner.components.registry import components
from runner.components.signature import parameters_of, summary_of
from runner.config.config import Config, Layer
from runner.config.files import with_config_files
from runner.config.options import GROUPS
from runner.config.stages import resolve_stages


def show_help(layers: Sequence[Layer]) -> None:
    config = resolve_stages(with_config_files(layers))[0].config
    print_help(INTRODUCTION, _sections(config))


def registered_commands() -> list[tuple[str, str]]:
    return [(lookup.name_for(c, None), summary_of(c.factory)) for c in components("command")]


def _sections(config: Config) -> Iterator[Section]:
    yield from about_runner(SUMMARIES + registered_commands())
    for group in GROUPS:
        yield summary_of(group), _flags(config, parameters_of(group))
    task_flags = [flag for flag in parameters_of(config.task_class) if flag in config.settings]
    yield f"Task {config['task']}: {summary_of(config.task_class)}", _flags(config, task_flags)
    for slot in config.slots.values():
        factory = config.factories[slot.name]
        title = f"{slot.name.replace('_', ' ').capitalize()} {config[slot.name] or 'none'}"
        summary = summary_of(factory) if factory else ""
        names = lookup.names(slot.kind, config["task"])
        of_torch = {c.name for c in components(slot.kind) if c.plugin == "torch.nn"}
        of_torch -= {
            config[slot.name],
            *(c.name for c in components(slot.kind) if c.plugin != "torch.nn"),
        }
        shown = [name for name in names if name not in of_torch]
        if shown != names:
            shown.append("those of torch.nn")
        if slot.may_be_empty:
            shown.append("none")
        default = config.settings[slot.name].parameter.default
        more = f" --{slot.base}2, 3 and so on add more." if slot.repeatable else ""
        choice = (
            f"--{slot.name} NAME",
            f"{slot.help} One of {', '.join(shown) or 'your own'}.{more} (default: {default})",
        )
        own = [flag for flag in config.slot_settings(slot.name) if flag != slot.name]
        yield f"{title}: {summary}" if summary else title, [choice, *_flags(config, own)]


def _flags(config: Config, flags: Iterable[str]) -> list[tuple[str, str]]:
    return [describe(flag, config.settings[flag].parameter) for flag in flags]
