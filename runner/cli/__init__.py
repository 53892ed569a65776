"""The `runner` command."""

import signal
import sys
from collections.abc import Sequence

from runner.cli.arguments import split_flags
from runner.console import console
from runner.errors import UserError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    try:
        _dispatch(sys.argv[1:] if arguments is None else arguments)
    except UserError as error:
        console.error(str(error))
        return error.exit_status
    except KeyboardInterrupt:
        console.error("interrupted")
        return 128 + signal.SIGINT
    finally:
        console.reset()
    return 0


def _dispatch(arguments: Sequence[str]) -> None:
    flags = split_flags(arguments)
    if "version" in flags:
        from importlib.metadata import version

        print(f"runner {version('flownet-runner')}")
        return

    # These import torch, which takes seconds.
    from runner.cli.help import format_help
    from runner.config.config import COMMAND_LINE, Layer
    from runner.config.resolve import resolve
    from runner.engine.run import run

    if flags.pop("help", None) is None:
        run([Layer(COMMAND_LINE, flags)])
    else:
        print(format_help(resolve([Layer(COMMAND_LINE, flags)])), end="")
