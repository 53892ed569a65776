"""The `runner` command."""

import errno
import signal
import sys
from collections.abc import Sequence

from runner.cli.arguments import split_command
from runner.cli.commands import keeping_out_local_plugins, run_command
from runner.components.text import Words
from runner.console import console, open_closed_streams, show_text
from runner.errors import RunStopped, UnknownFlag, UserError, reporting_out_of_memory
from runner.runtime.allocator import tune_allocator


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    tune_allocator()
    open_closed_streams()
    try:
        with reporting_out_of_memory("use smaller inputs"):
            status = _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        return 1 if status == 0 and console.has_lost_output else status
    except UserError as error:
        if console.rank == 0 or not isinstance(error, RunStopped):  # all ranks raise RunStopped
            console.error(str(error))
        return error.exit_status
    except OSError as error:
        if error.errno not in (errno.ENAMETOOLONG, errno.EACCES) or not error.filename:
            raise
        console.error(f"{error.filename}: {str(error.strerror).lower()}")  # even exists() raises it
        return UserError.exit_status
    except KeyboardInterrupt:
        console.error("interrupted")
        return 128 + signal.SIGINT
    finally:
        console.reset()


def _dispatch(arguments: list[str]) -> int:
    if arguments[:2] == ["completion", "--line"]:  # the value of --line must not be parsed
        return run_command(arguments[0], arguments[1:])
    words, flags = split_command(arguments)
    with keeping_out_local_plugins(words, flags):
        if words:
            return run_command(arguments[0], arguments[1:])
        _run(flags)
    return 0


def _run(flags: dict[str, Words]) -> None:
    """Start a run, or show the version, help or config. Imports are late, since torch's is slow."""
    if "version" in flags:
        from importlib.metadata import version

        show_text(f"runner {version('flownet-runner')}\n")
        return

    if [*flags] == ["help"]:
        from runner.cli.overview import show_overview

        show_overview()
        return

    from runner.cli.help import show_help
    from runner.cli.print_config import print_config
    from runner.config.config import COMMAND_LINE, Layer
    from runner.config.resolve import resolve_options
    from runner.engine.run import run

    wants_help = flags.pop("help", None) is not None
    given = Layer(COMMAND_LINE, flags)
    if wants_help:
        show_help([given])
    elif resolve_options([given], only=["print_config"]).print_config:
        print_config([given])
    else:
        try:
            run([given])
        except UnknownFlag as error:
            if error.flag == "vary":
                raise UserError("--vary is a flag of `runner sweep`") from None
            raise
