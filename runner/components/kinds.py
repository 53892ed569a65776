"""Which kind of component a class is, from what it inherits and which methods it has."""

import inspect
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import nn, optim
from torch.nn.modules.loss import _Loss
from torch.utils.data import Dataset

from runner.components.registry import plugin_of
from runner.introspection import signature_of
from runner.task import Task

#: The methods that only a callback has.
EVENTS = (
    *("pass_started", "weights_updated", "batch_finished", "pass_finished", "logged"),
    *("epoch_finished", "scored", "saving", "published_weights"),
)
_BASES = {"task": Task, "optimizer": optim.Optimizer, "scheduler": optim.lr_scheduler.LRScheduler}
_LOSS_NAME = re.compile(r"(Loss|Criterion)(?![a-z])|(^|_)loss$")
_PREDICTION = re.compile(r"out|pred|logit|estimat|y_?hat")
_TARGET = re.compile(r"target|truth|true|label|expected|(^|_)gt($|_)|^y$")


def kind_of(member: Any) -> str | None:
    if not inspect.isclass(member) or inspect.isabstract(member):
        return None
    if getattr(member, "_is_protocol", False):
        return None
    for kind, base in _BASES.items():
        if issubclass(member, base):
            return kind
    if _has(member, "update", "compute"):  # first, since a metric may be a module too
        return "metric"
    if issubclass(member, nn.Module):
        if member.forward is nn.Module.forward:
            return None
        return "loss" if _is_loss(member) else "model"
    if issubclass(member, Dataset):
        return "dataset"
    if _has(member, "__len__", "__getitem__") and not issubclass(member, tuple | dict | str):
        return "dataset"
    if _has(member, "take_step"):
        return "strategy"
    return "callback" if any(_has(member, event) for event in EVENTS) else None


def offered_by(module: ModuleType) -> Iterator[tuple[str, str, Any]]:
    """Kind, name and class of what `__all__` lists, or else of the plugin's own public classes."""
    listed = getattr(module, "__all__", None)
    for name in [*vars(module)] if listed is None else listed:
        member = getattr(module, name, None)
        if kind := kind_of(member):
            is_own = plugin_of(member.__module__) == plugin_of(module.__name__)
            if listed is not None or (is_own and not name.startswith("_")):
                yield kind, name, member


def _has(member: type, *methods: str) -> bool:
    # Not getattr, which would also find the metaclass's, such as an Enum's __len__.
    return all(
        any(callable(vars(base).get(method)) for base in member.__mro__) for method in methods
    )


def _is_loss(module: type[nn.Module]) -> bool:
    if issubclass(module, _Loss) or any(_LOSS_NAME.search(b.__name__) for b in module.__mro__):
        return True
    declared = list(signature_of(module.forward).parameters.values())[1:]
    required = [
        parameter.name.lower()
        for parameter in declared
        if parameter.default is parameter.empty
        and parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    if len(required) < 2:
        return False
    has_no_weights = module.__init__ is nn.Module.__init__
    return has_no_weights or bool(_PREDICTION.search(required[0]) or _TARGET.search(required[1]))
