"""The full `--help`, shown when other flags are given. It lists the chosen components' flags."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from runner.cli.commands import SUMMARIES
from runner.cli.help_text import INTRODUCTION, Section, about_runner, describe, print_help
from runner.components import lookup
from runner.components.choices import choices_for, names_in
from runner.components.nested import Takes
from runner.components.registry import components
from runner.components.signature import Parameter, parameters_of, summary_of, takes_any_keyword
from runner.config.config import Config, Layer
from runner.config.files import with_config_files
from runner.config.options import GROUPS
from runner.config.slots import Slot
from runner.config.stages import resolve_stages
from runner.errors import format_names


def show_help(layers: Sequence[Layer]) -> None:
    config = resolve_stages(with_config_files(layers))[0].config
    sections = about_runner(SUMMARIES + registered_commands())
    sections += [(summary_of(group), _flags(config, parameters_of(group))) for group in GROUPS]
    task_flags = [flag for flag in parameters_of(config.task_class) if flag in config.settings]
    title = f"Task {config['task']}: {summary_of(config.task_class)}"
    sections.append((title, _flags(config, task_flags)))
    sections += [_slot_section(config, slot) for slot in config.slots.values()]
    if collating := [flag for flag in config.settings if flag.startswith("collate_fn_")]:
        sections.append((f"Collate function {config['collate_fn']}", _flags(config, collating)))
    if of_metrics := [flag for flag in config.settings if flag.startswith("metrics_")]:
        sections.append(("Metrics", _flags(config, of_metrics)))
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
    unsettable = [
        (f"({flag.removeprefix(f'{slot.name}_')})", f"This parameter cannot be set: {reason}.")
        for flag, reason in config.unsettable.items()
        if slot.owns(flag)
    ]
    entries = [(f"--{slot.name} NAME", text), *_flags(config, own), *unsettable]
    if factory and takes_any_keyword(factory):
        entries.append((f"--{slot.name}_KEYWORD VALUE", "Any other keyword, for its **kwargs."))
    return title, entries


def _flags(config: Config, flags: Iterable[str]) -> list[tuple[str, str]]:
    return [describe(flag, _with_choices(config, flag)) for flag in flags]


def _with_choices(config: Config, flag: str) -> Parameter:
    """Return a flag's parameter. For a nested one, the help also says what it can choose."""
    parameter, argument = config.settings[flag].parameter, config.nested.get(flag)
    if argument is None:
        return parameter
    if argument.owner is None:  # The core's own flag has help enough.
        return replace(parameter, type=None)
    if argument.type.takes in (Takes.LIST, Takes.TUPLE):
        text = f"A list, whose items have the flags --{flag}_0 and so on."
    else:
        *groups, of_torch = choices_for(argument.type, argument.owner, config["task"])
        names = names_in(groups) if argument.type.bases else names_in(groups[:2])
        others = "a class of torch.nn, or a dotted path" if of_torch else "a dotted path"
        text = f"One of {format_names(names)}; or {others}." if names else f"It takes {others}."
    return replace(parameter, help=f"{parameter.help} {text}".strip())
