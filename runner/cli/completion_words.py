"""The words that complete a half-typed command: commands, flags and their values."""

import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress

from runner.cli.arguments import dataset_flags_in_full, split_command
from runner.cli.commands import BUILT_IN, find_command, keeping_out_local_plugins
from runner.cli.function_command import CommandSignature
from runner.components.choices import choices_for, names_in
from runner.components.discovery import recipes
from runner.components.lookup import names
from runner.components.nested import Takes
from runner.components.registry import KINDS
from runner.components.signature import parameter_from, parameters_of
from runner.components.text import Words
from runner.components.values import ValueType
from runner.config.config import COMMAND_LINE, Config, Layer
from runner.config.files import with_config_files
from runner.config.options import PLUGIN_FLAGS
from runner.config.resolve import load_plugins
from runner.config.slots import kind_chosen_by
from runner.config.stages import resolve_stages
from runner.errors import UserError
from runner.sweeps.options import SweepOptions


def complete(line: str) -> list[str]:
    """List the completions for the last word of a command line."""
    with suppress(UserError, ValueError):  # a half-typed command is often invalid
        _, *before, begun = shlex.split(f"{line}\0")
        begun = begun.removesuffix("\0")
        with keeping_out_local_plugins(*split_command(before)):
            found = {word for word in _choices(before, begun) if word.startswith(begun)}
        # Drop words that need quotes, since a shell inserts them unquoted.
        return sorted(word for word in found if shlex.quote(word) == word)
    return []


def _choices(before: list[str], begun: str) -> Iterable[str]:
    words, flags = split_command(before)
    wants_flag = begun.startswith("-")
    open_flag = None if wants_flag or not flags else _last_flag(before)
    given = {flag: raw for flag, raw in flags.items() if flag not in (open_flag, "help")}
    load_plugins([Layer(COMMAND_LINE, given)])
    match words:
        case [] if not before and not wants_flag:
            return [*BUILT_IN, *names("command", None)]
        case [] | ["check"]:
            return run_words(given, open_flag, is_check=bool(words))
        case ["sweep"] if "sweep" not in names("command", None):
            return sweep_words(given, open_flag)
        case ["list", *_]:
            if wants_flag:
                return [f"--{flag}" for flag in PLUGIN_FLAGS]
            return [] if flags else KINDS
        case ["completion"]:
            return ("bash", "zsh", "fish")
        case [name, *_] if wants_flag:
            return [f"--{flag}" for flag in CommandSignature(name, find_command(name, given)).flags]
    return []


def _last_flag(words: list[str]) -> str:
    start = max(index for index, word in enumerate(words) if not split_command([word])[0])
    return next(iter(split_command([words[start]])[1]))


def run_words(given: Mapping[str, Words], open_flag: str | None, is_check: bool) -> list[str]:
    """List a run's completions: the values of `open_flag`, or all flags if that is None."""
    config = _config(dataset_flags_in_full(given) if is_check else given)
    if open_flag is None:
        flags = [*config.settings, "help"]
        if is_check:
            flags += [f.removeprefix("training_") for f in config.slot_settings("training_dataset")]
        return [f"--{flag}" for flag in flags]
    kind = "dataset" if open_flag == "dataset" else kind_chosen_by(open_flag)
    if kind:
        return names(kind, config["task"] if "task" in given else None)
    if argument := config.nested.get(open_flag):
        nested = argument.type
        if nested.takes is Takes.LIST:
            nested = parameter_from("", nested.items[0]).nested or nested
        return names_in(choices_for(nested, argument.owner, config["task"]))
    if open_flag == "config":
        return [*recipes(config["plugin"], local=not config["no_local_plugins"])]
    setting = config.settings.get(open_flag)
    return _listed_by(setting.parameter.type) if setting else []


def sweep_words(given: Mapping[str, Words], open_flag: str | None) -> list[str]:
    own = parameters_of(SweepOptions)
    if open_flag and open_flag != "vary" and open_flag in own:
        return _listed_by(own[open_flag].type)
    of_a_run = {flag: words for flag, words in given.items() if flag not in own}
    if open_flag == "vary":
        return [f"{flag}=" for flag in _config(of_a_run).settings]
    own_flags = [] if open_flag else [f"--{flag}" for flag in own]
    return run_words(of_a_run, open_flag, False) + own_flags


def _listed_by(value_type: ValueType | None) -> list[str]:
    listed = re.findall(r"\{(.*?)\}", value_type.metavar) if value_type else []
    return [value for values in listed for value in values.split(",")]


def _config(given: Mapping[str, Words]) -> Config:
    """Resolve a half-typed command, skipping flags that are not valid yet."""
    held: dict[str, Words] = {}
    first = (*PLUGIN_FLAGS, "task", "config")
    order = sorted(
        given, key=lambda f: (f not in first, f != "strategy", not kind_chosen_by(f), len(f))
    )
    for flag in order:  # flags that add other flags come first
        with suppress(UserError):
            _resolved(held | {flag: given[flag]})
            held[flag] = given[flag]
    return _resolved(held)


def _resolved(flags: Mapping[str, Words]) -> Config:
    return resolve_stages(with_config_files([Layer(COMMAND_LINE, flags)]))[0].config
