"""Subcommands such as `runner list`: the core's own, and functions that plugins register."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name
from typing import Any

from runner.cli.arguments import split_command
from runner.cli.function_command import CommandSignature
from runner.components.text import Words
from runner.console import notice
from runner.errors import UnknownComponent, UserError, nearest

#: The core's commands: each one's function, which is imported when it is used, and a summary.
BUILT_IN = {
    "list": ("runner.cli.listing:list_components", "Show every component."),
    "check": ("runner.cli.checking:check", "Try a model, a loss or a dataset in seconds."),
    "predict": ("runner.cli.predicting:predict", "Run a model on an image, a folder or a video."),
    "inspect": (
        "runner.cli.inspection:inspect_checkpoint",
        "Show what a checkpoint holds, or its layers.",
    ),
    "export": ("runner.export:export", "Write a model as ONNX or safetensors."),
    "sweep": ("runner.cli.sweeping:sweep", "Run many trials over some flags' values."),
    "compare": ("runner.cli.comparing:compare_runs", "Compare the settings and scores of runs."),
    "completion": ("runner.cli.completion:completion", "Print a shell's completion script."),
}
SUMMARIES = [(name, summary) for name, (_, summary) in BUILT_IN.items()]
#: These parse their own arguments. For the others, the function's signature is the command line.
_PARSE_THEMSELVES = ("check", "sweep", "completion")


def run_command(name: str, arguments: Sequence[str]) -> int:
    """Run a subcommand and return its exit status."""
    if name == "completion":  # shells call it at start-up, so it must not import plugins
        function = resolve_name(BUILT_IN[name][0])
    else:
        function = find_command(name, split_command(arguments)[1])
    if name in _PARSE_THEMSELVES and function.__module__.startswith("runner.cli."):
        status = function(arguments)
    else:
        status = CommandSignature(name, function).call(*split_command(arguments))
    return status if type(status) is int else 0


def find_command(name: str, flags: Mapping[str, Words]) -> Callable[..., Any]:
    """Import the plugins and return a command's function. A plugin may override a built-in one."""
    from runner.components import lookup
    from runner.config.config import COMMAND_LINE, Layer
    from runner.config.files import with_config_files
    from runner.config.resolve import load_plugins

    layers = [Layer(COMMAND_LINE, flags)]
    load_plugins(with_config_files(layers) if name == "check" else layers)  # check takes --config
    found = lookup.candidates("command", name)
    if name in BUILT_IN and not found:
        return resolve_name(BUILT_IN[name][0])
    if name in BUILT_IN:
        notice(f"The command {name} is the one of the plugin {found[0].plugin}, not the built-in")
    lookup.notice_if_shadowing("command", name)
    try:
        return lookup.find("command", name, "its first word").factory
    except UnknownComponent:
        match = nearest(name, [*BUILT_IN, *lookup.names("command", None)])
        advice = f"did you mean {match}?" if match else "flags start with --, see runner --help"
        raise UserError(f"{name!r} is not a flag or command; {advice}") from None


def keeping_out_local_plugins(
    words: Sequence[str], flags: Mapping[str, Words]
) -> AbstractContextManager[None]:
    """Return a context that skips ./plugins, for `--no_local_plugins` and `runner inspect`."""
    only_reads = [*words[:1]] == ["inspect"] and "layers" not in flags
    if "no_local_plugins" not in flags and not only_reads:
        return nullcontext()
    from runner.components.discovery import local_plugins_off
    from runner.config.config import COMMAND_LINE, Layer
    from runner.config.resolve import resolve_options

    switch = Layer(COMMAND_LINE, {"no_local_plugins": flags.get("no_local_plugins", True)})
    return local_plugins_off(resolve_options([switch]).no_local_plugins)
