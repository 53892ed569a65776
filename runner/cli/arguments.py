"""Splitting a command line into flags and their values.

argparse cannot do this part: which flags exist depends on the classes that other flags and a
checkpoint choose, and it takes `-1e-4` for a flag.
"""

import re
from collections.abc import Mapping, Sequence

from runner.components.text import Words
from runner.config.options import ALIASES, REPEATABLE
from runner.errors import UserError

_SHORT = {alias: flag for alias, flag in ALIASES.items() if not alias.startswith("--")}
_SHORT["-h"] = "help"


def split_command(
    arguments: Sequence[str], repeatable: Sequence[str] = ()
) -> tuple[list[str], dict[str, Words]]:
    """Return the words before the first flag, and the words that follow each flag.

    If a flag is given twice the last use counts, unless it is in `REPEATABLE` or `repeatable`.
    """
    flags: dict[str, Words] = {}
    leading = words = Words()
    for argument in arguments:
        if _is_flag(argument):
            name, attached = _name_and_value(argument)
            adds = name in (*REPEATABLE, *repeatable)
            words = flags[name] = Words(flags.get(name, []) if adds else [])
            if attached is not None:
                words.append(attached)
        else:
            words.append(argument)
    return leading, flags


def dataset_flags_in_full(flags: Mapping[str, Words]) -> dict[str, Words]:
    """Expand `--dataset` to `--training_dataset`, a shorthand that `runner check` accepts."""
    return {re.sub(r"^(?=dataset(_|$))", "training_", flag): raw for flag, raw in flags.items()}


def _is_flag(argument: str) -> bool:
    return re.match(r"--|-(?!inf(inity)?$)[a-z]", argument, re.IGNORECASE) is not None


def _name_and_value(argument: str) -> tuple[str, str | None]:
    spelling, equals, text = argument.partition("=")
    value = text if equals else None
    if spelling.startswith("--"):
        name = spelling[2:].replace("-", "_")
        return ALIASES.get(f"--{name}", name), value
    if spelling in _SHORT:
        return _SHORT[spelling], value
    joined = re.fullmatch(r"(-[a-z]+)(-?\d+)", argument)  # -b8
    if joined and joined[1] in _SHORT:
        return _SHORT[joined[1]], joined[2]
    raise UserError(f"{spelling}: no such flag; long flags start with two hyphens, see --help")
