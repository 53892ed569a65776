"""Shell completion of a run's flags and their values, from the flags typed so far."""

import re
from collections.abc import Mapping

from runner.cli.arguments import dataset_flags_in_full
from runner.components.lookup import names
from runner.components.recipes import recipes
from runner.components.signature import parameters_of
from runner.components.text import Words
from runner.components.values import ValueType
from runner.config.config import COMMAND_LINE, Config, Layer
from runner.config.files import with_config_files
from runner.config.options import PLUGIN_FLAGS
from runner.config.slots import kind_chosen_by
from runner.config.stages import resolve_stages
from runner.errors import UserError
from runner.sweeps.options import SweepOptions


def run_words(given: Mapping[str, Words], open_flag: str | None, is_check: bool) -> list[str]:
    """List the values that `open_flag` can take or, without one, the run's flags."""
    config = _config(dataset_flags_in_full(given) if is_check else given)
    if open_flag is None:
        flags = [*config.settings, "help"]
        if is_check:
            flags += [f.removeprefix("training_") for f in config.slot_settings("training_dataset")]
        return [f"--{flag}" for flag in flags]
    kind = "dataset" if open_flag == "dataset" else kind_chosen_by(open_flag)
    if kind:
        return names(kind, config["task"] if "task" in given else None)
    if open_flag == "config":
        return [*recipes(config["plugin"], local=not config["no_local_plugins"])]
    value_type = open_flag in config.settings and config.settings[open_flag].parameter.type
    return _listed_by(value_type or None)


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
    for flag in sorted(
        given, key=lambda f: (f not in first, f != "strategy", not kind_chosen_by(f))
    ):
        try:
            _resolved(held | {flag: given[flag]})
            held[flag] = given[flag]
        except UserError:
            continue
    return _resolved(held)


def _resolved(flags: Mapping[str, Words]) -> Config:
    return resolve_stages(with_config_files([Layer(COMMAND_LINE, flags)]))[0].config
