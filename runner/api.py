"""The Python API: `run`, `load_model` and `load_predictor`. Bad input raises `UserError`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from setproctitle import getproctitle, setproctitle
from torch import nn

from runner.callbacks.records import read_metrics
from runner.console import console, open_closed_streams
from runner.engine import run as engine
from runner.engine.load import ModelLoader, Predictor
from runner.engine.run import Result
from runner.errors import NeedsImports, UserError
from runner.keywords import layers_from
from runner.runtime.seeding import preserve_rng_state

File = str | os.PathLike[str]


def run(config: File | Sequence[File] | Mapping[str, Any] | None = None, **flags: Any) -> Result:
    """Train, evaluate or infer, as in `run(model="TinyFlow", optimizer_lr=1e-3)`.

    Args:
        config: Config files or recipes, or the settings that one would hold.
        flags: Any of the command's flags, which override `config`. A slot also takes a class,
            or an object such as a model, a loss, a dataset or a DataLoader.
    """
    if isinstance(config, Mapping):
        layers = layers_from(config, flags)
    else:
        layers = layers_from(flags if config is None else {"config": config, **flags})
    if any("print_config" in layer.values for layer in layers):
        raise UserError("--print_config is only for the command")
    open_closed_streams()
    title = getproctitle()
    try:
        with _advice_for_python():
            result = engine.run(layers)
        return replace(result, history=list(read_metrics(result.folder / "metrics.jsonl")))
    finally:
        setproctitle(title)
        console.reset()


def load_model(checkpoint: File, **flags: Any) -> nn.Module:
    """Load the model of a checkpoint, or the best in a run's folder, on the CPU in eval mode.

    Args:
        checkpoint: A file, a run's folder or a URL, as for `--weights`.
        flags: Further flags, such as `model` for a bare state dict, or `plugin`.
    """
    layers = layers_from({**flags, "weights": checkpoint})
    with console.muted(keep_warnings=True), preserve_rng_state(), _advice_for_python():
        return ModelLoader(layers).load()


def load_predictor(*, quiet: bool = True, **flags: Any) -> Predictor:
    """Load a model with its task's pre- and post-processing, on its device and in its precision.

    Args:
        quiet: Whether to print nothing about what is loaded. Warnings are always shown.
        flags: The flags for the model, its weights and the hardware. If they name no weights,
            the model's published ones are used.
    """
    with console.muted(keep_warnings=True) if quiet else nullcontext(), _advice_for_python():
        return Predictor(layers_from(flags))


@contextmanager
def _advice_for_python() -> Iterator[None]:
    """Adapt the block's errors for a Python caller."""
    try:
        yield
    except NeedsImports as error:
        raise UserError(f"{error} (here, give the flags that you left out as keywords)") from None
    except UserError as error:  # the caller may be a component of another run, with its own flags
        error.slot = error.parameter = None
        raise
