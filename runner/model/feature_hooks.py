"""Finding a model's layers by name, and capturing their outputs with forward hooks."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn

from runner.errors import UserError, nearest
from runner.samples import tensors_in


class FeatureHooks:
    """Captures the outputs of named layers, per thread, since DataParallel's copies share hooks."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        self._names, self._layers = names, [_find_layer(model, name) for name in names]
        self._by_thread: dict[int, dict[int, torch.Tensor]] = {}

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for index, layer in enumerate(self._layers):
                hooks.enter_context(layer.register_forward_hook(partial(self._capture, index)))
            yield

    def take(self) -> list[torch.Tensor]:
        """Return this thread's captured outputs. A layer that ran twice gives its last one."""
        found = self._by_thread.pop(threading.get_ident(), {})
        for index, name in enumerate(self._names):
            if index not in found:
                raise UserError(f"the layer {name} is never called, or returns no tensor")
        return [found[index] for index in range(len(self._names))]

    def _capture(self, index: int, layer: nn.Module, inputs: Any, output: Any) -> None:
        if tensors := tensors_in(output):  # copied, since the next layer may work in place
            own = self._by_thread.setdefault(threading.get_ident(), {})
            own[index] = tensors[0].to(torch.float32, copy=True)


def name_matches(name: str, patterns: Sequence[str]) -> bool:
    """Tell whether a parameter's name, or a module that it is in, matches a pattern (* and ?)."""
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns)


def _find_layer(model: nn.Module, name: str) -> nn.Module:
    for full_name in (name, f"layers.{name}"):
        try:
            return model.get_submodule(full_name)
        except AttributeError:
            continue
    layers = getattr(model, "layers", None)
    if name.lstrip("-").isdecimal() and isinstance(layers, nn.ModuleList | nn.Sequential):
        advice = f"its layers run from 0 to {len(layers) - 1}"
    elif match := nearest(name, dict(model.named_modules())):
        advice = f"did you mean {match}?"
    else:
        parts = [part for part, _ in model.named_modules() if part and part.count(".") < 2]
        advice = f"its parts include {', '.join(parts)[:400]}"
    raise UserError(f"{type(model).__name__} has no layer {name}; {advice}")
