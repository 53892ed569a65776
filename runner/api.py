"""The Python API: `run`, `load_model` and `load_predictor`. Bad input raises `UserError`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from setproctitle import getproctitle, setproctitle
from torch import nn

from runner.components import registry
from runner.components.lookup import name_for
from runner.components.registry import LOCAL_FOLDER, Component
from runner.components.text import Words
from runner.config.config import COMMAND_LINE, Layer
from runner.config.files import flattened
from runner.config.resolve import STAGES, load_plugins
from runner.config.slots import kind_chosen_by
from runner.console import console, open_closed_streams
from runner.engine import run as engine
from runner.engine.load import ModelLoader, Predictor
from runner.engine.run import Result
from runner.errors import NeedsImports, UserError
from runner.runtime.seeding import preserve_rng_state

File = str | os.PathLike[str]


def run(config: File | Sequence[File] | Mapping[str, Any] | None = None, **flags: Any) -> Result:
    """Train, evaluate or infer, as in `run(model="TinyFlow", optimizer_lr=1e-3)`.

    Args:
        config: Config files or recipes, or the settings that one would hold.
        flags: Any of the command's flags, which override `config`. A slot also takes a class.
    """
    if isinstance(config, Mapping):
        layers = _layers(config, flags)
    else:
        layers = _layers(flags if config is None else {"config": config, **flags})
    if any("print_config" in layer.values for layer in layers):
        raise UserError("--print_config is only for the command")
    open_closed_streams()
    title = getproctitle()
    try:
        with _advice_for_python():
            return engine.run(layers)
    finally:
        setproctitle(title)
        console.reset()


def load_model(checkpoint: File, **flags: Any) -> nn.Module:
    """Load the model of a checkpoint, or the best in a run's folder, on the CPU in eval mode.

    Args:
        checkpoint: A file, a run's folder or a URL, as for `--weights`.
        flags: Further flags, such as `model` for a bare state dict, or `plugin`.
    """
    layers = _layers({**flags, "weights": checkpoint})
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
        return Predictor(_layers(flags))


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


def _layers(*settings: Mapping[str, Any]) -> list[Layer]:
    """Turn keyword arguments into layers, with paths as text and classes as their names."""
    layers = [Layer(COMMAND_LINE, _map_values(flattened(values), _as_text)) for values in settings]
    if any(_holds_class(layer.values) for layer in layers):
        load_plugins(layers)  # a class may be one of theirs
    return [Layer(COMMAND_LINE, _map_values(layer.values, _as_name)) for layer in layers]


def _map_values(values: Mapping[str, Any], change: Any) -> dict[str, Any]:
    def changed(flag: str, value: Any) -> Any:
        if isinstance(value, Words) or not isinstance(value, list | tuple):
            return change(flag, value)
        if flag == STAGES:
            return [_map_values(flattened(stage), change) for stage in value]
        return [change(flag, item) for item in value]

    return {flag: changed(flag, value) for flag, value in values.items()}


def _as_text(flag: str, value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _holds_class(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    return any(map(_holds_class, value)) if isinstance(value, list) else callable(value)


def _as_name(flag: str, value: Any) -> Any:
    """Replace a class by its name. One that no plugin provides is named by its dotted path."""
    kind = kind_chosen_by(flag)
    if not kind or value is None or isinstance(value, str | Words):
        return value
    if not (callable(value) and hasattr(value, "__name__")):
        raise UserError(
            f"--{flag}: give the class or its name, not a {type(value).__name__} object, so that "
            "a checkpoint can build it again"
        )
    for component in registry.components(kind):
        was_given_before = component.yields and component.plugin == value.__module__
        if was_given_before or not _is_same_code(component.factory, value):
            continue
        if kind == "metric" and component.suits_any_task and component.name != value.__name__:
            return f"{value.__module__}.{value.__name__}"  # its scores go by the class's name
        return name_for(component, None)
    given = Component(kind, value.__name__, value, value.__module__, yields=True)
    registry.remove(lambda c: (c.kind, c.qualified_name) == (kind, given.qualified_name))
    registry.add(given)
    return given.qualified_name


def _is_same_code(offered: Any, given: Any) -> bool:
    """Tell whether two classes are one. `from plugins.mine import Net` imports a second copy."""
    imported_twice = given.__module__ == f"{LOCAL_FOLDER}.{offered.__module__}"
    return offered is given or (imported_twice and offered.__qualname__ == given.__qualname__)
