"""`runner --help` without other flags. It avoids importing plugins and torch, which is slow."""

import ast
from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from runner.cli.commands import SUMMARIES
from runner.cli.help_text import INTRODUCTION, about_runner, describe, print_help
from runner.components.importing import location_of
from runner.components.registry import LOCAL_FOLDER
from runner.components.signature import parameters_of, summary_of
from runner.config.options import GROUPS
from runner.config.slots import SLOTS

_MORE = (
    "runner --task flow --help",
    "This help, plus the task's flags (--crop_size, --save_flow ...), the classes to choose "
    "from, and the flags of the chosen ones. --help beside any other flag shows the same.",
)


def show_overview() -> None:
    sections = about_runner(SUMMARIES + _plugins_commands())
    for group in GROUPS:
        flags = [describe(flag, parameter) for flag, parameter in parameters_of(group).items()]
        sections.append((summary_of(group), flags))
    slots = [(f"--{name} NAME", slot.help) for name, slot in SLOTS.items()]
    sections.append(("Components, whose parameters become flags such as --optimizer_lr", slots))
    more = [_MORE, ("runner list", "Every component and command, and where it is from.")]
    print_help(INTRODUCTION, [*sections, ("More", more)])


def _plugins_commands() -> list[tuple[str, str]]:
    installed = {entry.module for entry in entry_points(group="runner.plugins")}
    own = [path for path in Path(LOCAL_FOLDER).glob("[!._]*") if path.name not in installed]
    if not any(map(_may_register_a_command, own)):
        return [(entry.name, _summary(entry)) for entry in entry_points(group="runner.commands")]
    from runner.cli.help import registered_commands
    from runner.config.resolve import load_plugins

    load_plugins([])
    return registered_commands()


def _may_register_a_command(plugin: Path) -> bool:
    files = [f for f in (plugin, *plugin.rglob("*.py")) if f.suffix == ".py" and f.is_file()]
    with suppress(OSError):
        return any(b'"command"' in file.read_bytes().replace(b"'", b'"') for file in files)
    return False


def _summary(entry: EntryPoint) -> str:
    """Read a command's docstring from its source, since importing its package imports torch."""
    package, *inner = entry.module.split(".")
    if place := location_of(package):
        module = place.joinpath(*inner)
        file = module / "__init__.py" if module.is_dir() else module.with_suffix(".py")
        with suppress(OSError, SyntaxError, ValueError):
            for node in ast.parse(file.read_bytes()).body:
                if isinstance(node, ast.FunctionDef) and node.name == entry.attr:
                    return " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
    return ""
