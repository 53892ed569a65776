"""`runner sweep`: separate the sweep's flags from those of its runs, and start it."""

from collections.abc import Sequence

from runner.cli.arguments import split_command
from runner.cli.function_command import CommandSignature
from runner.errors import UnknownFlag, UserError, import_extra, nearest
from runner.sweeps.options import SweepOptions


def sweep(arguments: Sequence[str]) -> None:
    words, flags = split_command(arguments, repeatable=("vary",))
    signature = CommandSignature("sweep", SweepOptions)
    if "help" in flags:
        signature.show_help()
        return
    options = signature.call(words, {f: flags.pop(f) for f in signature.flags if f in flags})
    if not options.vary:
        raise UserError("say what to vary, as in --vary optimizer_lr=1e-4,1e-3")
    import_extra("optuna", "optuna")
    from runner.sweeps.sweep import Sweep

    try:
        Sweep(options, flags).run()
    except UnknownFlag as error:
        match = nearest(error.flag, [*signature.flags, *error.known])
        if match in signature.flags and error.flag in flags:
            raise UserError(f"--{error.flag}: no such flag; did you mean --{match}?") from None
        raise
