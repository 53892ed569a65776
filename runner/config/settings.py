"""Parsing a flag's value from the last layer that gives it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from runner.components.signature import Parameter
from runner.components.text import Words, to_words
from runner.config.config import COMMAND_LINE, DEFAULT, FALLBACK, Layer, Setting


def read_settings(flags: Mapping[str, Parameter], layers: Sequence[Layer]) -> dict[str, Setting]:
    """Parse each flag from the last layer that has it, or else take its default."""
    settings = {}
    for flag, parameter in flags.items():
        giving = [layer for layer in layers if flag in layer.values]
        if giving and giving[0].source == DEFAULT:  # the task's default replaces the parameter's
            parameter = replace(parameter, default=read_setting(flag, parameter, giving[0]).value)
        unset = Setting(parameter, parameter.default, DEFAULT)
        settings[flag] = read_setting(flag, parameter, giving[-1]) if giving else unset
    return settings


def read_setting(flag: str, parameter: Parameter, layer: Layer) -> Setting:
    assert parameter.type
    raw = layer.values[flag]
    # A stored default comes back as the very default, even one that its annotation forbids.
    if not isinstance(raw, Words) and to_words(raw) == to_words(parameter.default):
        return Setting(parameter, parameter.default, layer.source)
    value = parameter.type.read_given(raw, context_of(flag, layer.source))
    return Setting(parameter, value, layer.source)


def context_of(flag: str, source: str) -> str:
    """Return the start of an error about a flag: the flag, or the file and its key."""
    return f"--{flag}" if source in (COMMAND_LINE, DEFAULT) else f"{source}: {flag}"


def dropped_flags(
    slot: str, chosen: Setting, before: Sequence[Layer], after: Sequence[Layer]
) -> dict[tuple[str, str], list[str]]:
    """List, by config file, the flags that were dropped since the slot got another class."""
    kept = {slot, *(flag for layer in after for flag in layer.values)}
    dropped = {}
    for layer in before:
        file = layer.source.partition(", stage ")[0]
        is_users = layer.trusted and file not in (DEFAULT, FALLBACK)
        flags = [flag for flag in layer.values if flag not in kept]
        if is_users and flags and not chosen.source.startswith(f"{file}, stage "):
            dropped[slot, layer.source] = flags
    return dropped
