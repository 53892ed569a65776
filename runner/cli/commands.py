"""First words: the core's own, and the functions that plugins register as commands."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name
from typing import Any

from runner.cli.arguments import split_command
from runner.components.text import Words
from runner.errors import UnknownComponent, UserError, nearest

#: Where each of the core's commands is, to be imported when it is used, and what it does.
BUILT_IN = {
    "list": ("runner.cli.listing:list_components", "Show every component."),
    "check": ("runner.cli.checking:check", "Try a model, a loss or a dataset in seconds."),
    "inspect": ("runner.cli.inspection:inspect_checkpoint", "Show what a checkpoint holds."),
    "export": ("runner.cli.exporting:export", "Write a model as ONNX or safetensors."),
    "sweep": ("runner.cli.sweeping:sweep", "Run many trials over some flags' values."),
    "compare": ("runner.cli.comparing:compare", "Set runs side by side."),
    "completion": ("runner.cli.completion:completion", "Print a shell's completion script."),
}
#: Plugins may have had commands of these names before the core did.
_YIELDING = ("export", "sweep", "compare")


def run_command(name: str, arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    if name in BUILT_IN and not (name in _YIELDING and _is_taken(name, arguments)):
        status = resolve_name(BUILT_IN[name][0])(arguments)
    else:
        status = _run_plugin_command(name, arguments)
    return status if type(status) is int else 0


def keeping_out_local_plugins(
    words: Sequence[str], flags: Mapping[str, Words]
) -> AbstractContextManager[None]:
    """If the command line asks for that, or only inspects a checkpoint."""
    if "no_local_plugins" not in flags and [*words[:1]] != ["inspect"]:
        return nullcontext()
    from runner.components.discovery import local_plugins_off
    from runner.config.config import COMMAND_LINE, Layer
    from runner.config.resolve import resolve_options

    switch = Layer(COMMAND_LINE, {"no_local_plugins": flags.get("no_local_plugins", True)})
    return local_plugins_off(resolve_options([switch]).no_local_plugins)


def call_with(arguments: Sequence[str], name: str, function: Callable[..., Any]) -> Any:
    """Run a function as the command `name`, or show its help."""
    from runner.cli.help import show_command_help
    from runner.cli.signatures import CommandSignature

    words, flags = split_command(arguments)
    signature = CommandSignature(name, function)
    return show_command_help(signature) if "help" in flags else signature.call(words, flags)


def find_command(name: str) -> Callable[..., Any]:
    from runner.components.lookup import find, names

    try:
        return find("command", name, "its first word").factory
    except UnknownComponent:
        match = nearest(name, [*BUILT_IN, *names("command", None)])
        advice = f"did you mean {match}?" if match else "flags start with --, see runner --help"
        raise UserError(f"{name!r} is not a flag or command; {advice}") from None


def _is_taken(name: str, arguments: Sequence[str]) -> bool:
    from runner.components.lookup import candidates
    from runner.config.config import COMMAND_LINE, Layer
    from runner.config.resolve import load_plugins

    load_plugins([Layer(COMMAND_LINE, split_command(arguments)[1])])
    return bool(candidates("command", name))


def _run_plugin_command(name: str, arguments: Sequence[str]) -> Any:
    from runner.config.config import COMMAND_LINE, Layer
    from runner.config.resolve import load_plugins

    load_plugins([Layer(COMMAND_LINE, split_command(arguments)[1])])
    return call_with(arguments, name, find_command(name))
