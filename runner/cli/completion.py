"""`runner completion`: shell scripts that call runner at each Tab to get the completions."""

from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

from runner.console import show_text
from runner.errors import UserError

# Each script falls back to file names if runner has no completions.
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
            from runner.cli.completion_words import complete  # imported late: it imports torch

            with redirect_stdout(StringIO()), redirect_stderr(StringIO()):  # a plugin may print
                found = complete(line)
            show_text("".join(f"{word}\n" for word in found))
        case ["-h" | "--help"]:
            show_text(f'{_USAGE}\n\nPut this in ~/.bashrc:  eval "$(runner completion bash)"\n')
        case _:
            raise UserError(_USAGE)
