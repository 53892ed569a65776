"""Shell completion. The shell asks at each Tab, since the flags depend on what has been typed."""

import shlex
from collections.abc import Iterable, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from io import StringIO

from runner.cli.arguments import split_command
from runner.cli.commands import BUILT_IN, find_command, keeping_out_local_plugins
from runner.console import show_text
from runner.errors import UserError

# Where there is no answer, each falls back to the names of files.
_SCRIPTS = {
    "bash": """\
_runner() {
    local IFS=$'\\n'
    COMPREPLY=($("$1" completion --line "${COMP_LINE:0:COMP_POINT}" 2>/dev/null))
}
complete -o default -F _runner runner""",
    "zsh": """\
_runner() {
    local -a found
    found=(${(f)"$($words[1] completion --line "${(j: :)words[1,CURRENT]}" 2>/dev/null)"})
    if (( $#found )); then compadd -a found; else _files; fi
}
compdef _runner runner""",
    "fish": """\
complete -c runner -a '(runner completion --line (commandline -cp) 2>/dev/null)'""",
}
_USAGE = f"usage: runner completion {'|'.join(_SCRIPTS)}"


def completion(arguments: Sequence[str]) -> None:
    match arguments:
        case [shell] if shell in _SCRIPTS:
            show_text(f"{_SCRIPTS[shell]}\n")
        case ["--line", line]:
            with redirect_stdout(StringIO()), redirect_stderr(StringIO()):  # a plugin may print
                found = complete(line)
            show_text("".join(f"{word}\n" for word in found))
        case ["-h" | "--help"]:
            show_text(f'{_USAGE}\n\nPut this in ~/.bashrc:  eval "$(runner completion bash)"\n')
        case _:
            raise UserError(_USAGE)


def complete(line: str) -> list[str]:
    """List the completions for the last word of a command line."""
    with suppress(UserError, ValueError):  # half a command is often no command
        _, *before, begun = shlex.split(f"{line}\0")
        begun = begun.removesuffix("\0")
        with keeping_out_local_plugins(*split_command(before)):
            found = {word for word in _choices(before, begun) if word.startswith(begun)}
        # A shell would put these on the command line as they are.
        return sorted(word for word in found if shlex.quote(word) == word)
    return []


def _choices(before: list[str], begun: str) -> Iterable[str]:
    from runner.cli.function_command import CommandSignature
    from runner.components.lookup import names
    from runner.components.registry import KINDS
    from runner.config.config import COMMAND_LINE, Layer
    from runner.config.options import PLUGIN_FLAGS
    from runner.config.resolve import load_plugins

    words, flags = split_command(before)
    wants_flag = begun.startswith("-")
    open_flag = None if wants_flag or not flags else _last_flag(before)
    given = {flag: raw for flag, raw in flags.items() if flag not in (open_flag, "help")}
    load_plugins([Layer(COMMAND_LINE, given)])
    match words:
        case [] if not before and not wants_flag:
            return [*BUILT_IN, *names("command", None)]
        case [] | ["check"]:
            from runner.cli.completion_flags import run_words

            return run_words(given, open_flag, is_check=bool(words))
        case ["sweep"] if "sweep" not in names("command", None):
            from runner.cli.completion_flags import sweep_words

            return sweep_words(given, open_flag)
        case ["compare", *_] if wants_flag and "compare" not in names("command", None):
            from runner.cli.comparing import compare_runs

            return [f"--{flag}" for flag in CommandSignature("compare", compare_runs).flags]
        case ["list", *_]:
            if wants_flag:
                return [f"--{flag}" for flag in PLUGIN_FLAGS]
            return [] if flags else KINDS
        case ["completion"]:
            return _SCRIPTS
        case [name, *_] if name not in BUILT_IN and wants_flag:
            return [f"--{flag}" for flag in CommandSignature(name, find_command(name)).flags]
    return []


def _last_flag(words: list[str]) -> str:
    start = max(index for index, word in enumerate(words) if not split_command([word])[0])
    return next(iter(split_command([words[start]])[1]))
