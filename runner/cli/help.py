"""The full `--help`, shown when other flags are given. It lists the chosen components' flags."""

from collections.abc import Iterable, Sequence

from runner.cli.commands import SUMMARIES
from runner.cli.help_text import INTRODUCTION, Section, about_runner, describe, print_help
from runner.components import lookup
from runner.components.registry import components
from runner.components.signature import parameters_of, summary_of
from runner.config.config import Config, Layer
from runner.config.files import with_config_files
from runner.config.options import GROUPS
from runner.config.slots import Slot
from runner.config.stages import resolve_stages


def show_help(layers: Sequence[Layer]) -> None:
    config = resolve_stages(with_config_files(layers))[0].config
    sections = about_runner(SUMMARIES + registered_commands())
    sections += [(summary_of(group), _flags(config, parameters_of(group))) for group in GROUPS]
    task_flags = [flag for flag in parameters_of(config.task_class) if flag in config.settings]
    title = f"Task {config['task']}: {summary_of(config.task_class)}"
    sections.append((title, _flags(config, task_flags)))
    sections += [_slot_section(config, slot) for slot in config.slots.values()]
    print_help(INTRODUCTION, sections)


def registered_commands() -> list[tuple[str, str]]:
    return [(lookup.name_for(c, None), summary_of(c.factory)) for c in components("command")]


def _slot_section(config: Config, slot: Slot) -> Section:
    chosen, factory = config[slot.name], config.factories[slot.name]
    title = f"{slot.name.replace('_', ' ').capitalize()} {chosen or 'none'}"
    if factory and summary_of(factory):
        title += f": {summary_of(factory)}"
    names = lookup.names(slot.kind, config["task"])
    not_of_torch = {c.name for c in components(slot.kind) if c.plugin != "torch.nn"}
    hidden = {c.name for c in components(slot.kind)} - not_of_torch - {chosen}
    shown = [name for name in names if name not in hidden]
    if shown != names:
        shown.append("those of torch.nn")
    if slot.may_be_empty:
        shown.append("none")
    default = config.settings[slot.name].parameter.default
    more = f" --{slot.base}2, 3 and so on add more." if slot.repeatable else ""
    text = f"{slot.help} One of {', '.join(shown) or 'your own'}.{more} (default: {default})"
    own = [flag for flag in config.slot_settings(slot.name) if flag != slot.name]
    return title, [(f"--{slot.name} NAME", text), *_flags(config, own)]


def _flags(config: Config, flags: Iterable[str]) -> list[tuple[str, str]]:
    return [describe(flag, config.settings[flag].parameter) for flag in flags]
