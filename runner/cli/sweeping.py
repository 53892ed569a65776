"""`runner sweep`: separate the sweep's flags from those of its runs, and start it."""

from collections.abc import Sequence

from runner.cli.arguments import split_command
from runner.cli.function_command import CommandSignature
from runner.errors import UserError, import_extra
from runner.sweeps.options import SweepOptions


def sweep(arguments: Sequence[str]) -> None:
    words, flags = split_command(arguments, repeatable=("vary",))
    signature = CommandSignature("sweep", SweepOptions)
    own = {flag: flags.pop(flag) for flag in (*signature.flags, "help") if flag in flags}
    options = signature.call(words, own)
    if options is None:  # --help was shown
        return
    if not options.vary:
        raise UserError("say what to vary, as in --vary optimizer_lr=1e-4,1e-3")
    import_extra("optuna", "optuna")
    from runner.sweeps.sweep import Sweep

    with signature.suggesting_own_flags(flags):
        Sweep(options, flags).run()
