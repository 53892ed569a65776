"""Subcommands such as `runner list`: the core's own, and functions that plugins register."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name
from typing import Any

from runner.cli.arguments import split_command
from runner.components.text import Words
from runner.console import notice
from runner.errors import UnknownComponent, UserError, nearest

#: Where each of the core's commands is, to be imported when it is used, and what it does.
BUILT_IN = {
    "list": ("runner.cli.listing:list_components", "Show every component."),
    "check": ("runner.cli.checking:check", "Try a model, a loss or a dataset in seconds."),
    "inspect": ("runner.cli.inspection:inspect_checkpoint", "Show what a checkpoint holds."),
    "export": ("runner.cli.exporting:export", "Write a model as ONNX or safetensors."),
    "sweep": ("runner.cli.sweeping:sweep", "Run many trials over some flags' values."),
    "compare": ("runner.cli.comparing:compare", "Compare the settings and scores of runs."),
    "completion": ("runner.cli.completion:completion", "Print a shell's completion script."),
}


def run_command(name: str, arguments: Sequence[str]) -> int:
    """Run a subcommand and return its exit status. A plugin's command wins over a built-in one."""
    is_plugins = name != "completion" and _is_plugin_command(name, arguments)  # which must be fast
    if name in BUILT_IN and not is_plugins:
        status = resolve_name(BUILT_IN[name][0])(arguments)
    else:
        status = call_with(arguments, name, find_command(name))
    return status if type(status) is int else 0


def keeping_out_local_plugins(
    words: Sequence[str], flags: Mapping[str, Words]
) -> AbstractContextManager[None]:
    """Keep ./plugins from being imported under `--no_local_plugins` and for `runner inspect`."""
    if "no_local_plugins" not in flags and [*words[:1]] != ["inspect"]:
        return nullcontext()
    from runner.components.discovery import local_plugins_off
    from runner.config.config import COMMAND_LINE, Layer
    from runner.config.resolve import resolve_options

    switch = Layer(COMMAND_LINE, {"no_local_plugins": flags.get("no_local_plugins", True)})
    return local_plugins_off(resolve_options([switch]).no_local_plugins)


def call_with(arguments: Sequence[str], name: str, function: Callable[..., Any]) -> Any:
    """Run a function as the command `name`, or show its help."""
    from runner.cli.function_command import CommandSignature

    words, flags = split_command(arguments)
    signature = CommandSignature(name, function)
    return signature.show_help() if "help" in flags else signature.call(words, flags)


def find_command(name: str) -> Callable[..., Any]:
    from runner.components.lookup import find, names

    try:
        return find("command", name, "its first word").factory
    except UnknownComponent:
        match = nearest(name, [*BUILT_IN, *names("command", None)])
        advice = f"did you mean {match}?" if match else "flags start with --, see runner --help"
        raise UserError(f"{name!r} is not a flag or command; {advice}") from None


def _is_plugin_command(name: str, arguments: Sequence[str]) -> bool:
    from runner.components.lookup import candidates, notice_if_shadowing
    from runner.config.config import COMMAND_LINE, Layer
    from runner.config.resolve import load_plugins

    load_plugins([Layer(COMMAND_LINE, split_command(arguments)[1])])
    found = candidates("command", name)
    if found and name in BUILT_IN:
        notice(
            f"The command {name} is the one of the plugin {found[0].plugin}, not the built-in one"
        )
    notice_if_shadowing("command", name)
    return bool(found)


def builtin_summaries() -> list[tuple[str, str]]:
    return [(name, summary) for name, (_, summary) in BUILT_IN.items()]
