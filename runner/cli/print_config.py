"""`--print_config`: show each setting and where it came from."""

from collections.abc import Sequence

from colorama import Fore

from runner.components.signature import REQUIRED
from runner.components.text import to_text
from runner.config.config import DEFAULT, Layer, Setting
from runner.console import console
from runner.engine.resume import find_resume_point
from runner.runtime.distributed import World


def print_config(layers: Sequence[Layer]) -> None:
    stages = find_resume_point(layers, World()).stages
    for flag, setting in stages[0].config.settings.items():
        if flag != "print_config":
            _show(flag, setting)
    for number, stage in enumerate(stages, start=1):
        for unit, length in stage.length.items():
            with console.section(f"stage {number}, {unit}: {length}", timed=False):
                for flag in stage.flags:
                    if flag in stage.config.settings:
                        _show(flag, stage.config.settings[flag])


def _show(flag: str, setting: Setting) -> None:
    value = to_text(setting.value)
    if setting.parameter.is_from_run and setting.source == DEFAULT:
        value = "(the run's)"
    elif setting.value is REQUIRED:
        value = "(not given)" if setting.parameter.may_omit else "(required)"
    colour = "" if setting.source == DEFAULT else Fore.MAGENTA
    console.print(f"{f'{flag}: {value}':<50}  # {setting.source}", colour)
