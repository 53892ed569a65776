"""Telling a class's kind (model, loss, dataset ...) from its bases and methods, and `register`."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, overload

from torch import nn, optim
from torch.nn.modules.loss import _Loss
from torch.utils.data import Dataset

from runner.compat import Factory
from runner.components.registry import KINDS, Component, add, plugin_of
from runner.introspection import forward_parameters
from runner.samples import TARGET_NAMES
from runner.task import Task

#: The methods that only a callback has.
EVENTS = (
    *("pass_started", "weights_updated", "batch_finished", "pass_finished", "logged"),
    *("epoch_finished", "scored", "saving", "published_weights", "run_started", "stage_started"),
    *("scalars_logged", "image_logged", "histogram_logged"),
)
_BASES = {"task": Task, "optimizer": optim.Optimizer, "scheduler": optim.lr_scheduler.LRScheduler}
_LOSS_NAME = re.compile(r"(Loss|Criterion)(?![a-z])|(^|_)loss$")
_PREDICTION = re.compile(r"out|pred|logit|estimat|y_?hat")
_TARGET = re.compile(r"target|truth|true|label|expected|(^|_)gt($|_)|^y$")
_MODEL_INPUT = re.compile(r"image|img|frame|pixel|video|audio|wave|token|ids$|idx|text|src")


@overload
def register(factory: Factory, **options: Any) -> Factory: ...
@overload
def register(**options: Any) -> Callable[[Factory], Factory]: ...
def register(  # type: ignore[misc]
    factory: Any = None,
    *,
    kind: str | None = None,
    name: str | None = None,
    task: str | None = None,
    yields: bool = False,
) -> Any:
    """Make a class or a factory function available to flags. It also works as a decorator.

    Args:
        factory: The class or function. Its parameters become flags.
        kind: "model", "loss", "dataset", "metric", "optimizer", "scheduler", "strategy",
            "callback", "helper", "format", "task" or "command". For a class it is usually detected.
        name: What users type; by default the factory's own name.
        task: The task that choosing it implies.
        yields: Lose to any other component of the same name, so that adding it breaks no plugin.
    """
    plugin = plugin_of(sys._getframe(1).f_globals.get("__name__", "__main__"))

    def add_to_registry(factory: Factory) -> Factory:
        its_kind = kind or kind_of(factory)
        if its_kind not in KINDS:
            raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {its_kind!r}")
        add(Component(its_kind, name or factory.__name__, factory, plugin, task, yields))
        return factory

    return add_to_registry if factory is None else add_to_registry(factory)


def kind_of(member: Any) -> str | None:
    """Detect which kind of component a class is. Return None if it is none."""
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
    is_indexed = _has(member, "__len__", "__getitem__")
    if issubclass(member, Dataset) or (is_indexed and not issubclass(member, tuple | dict | str)):
        return "dataset"
    if _has(member, "take_step"):
        return "strategy"
    return "callback" if any(_has(member, event) for event in EVENTS) else None


def components_in(module: ModuleType) -> Iterator[tuple[str, str, Any]]:
    """Yield (kind, name, class) for a module's `__all__`, or else for its own public classes."""
    listed = getattr(module, "__all__", None)
    names = list(vars(module)) if listed is None else listed
    for name in names:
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


def may_be_model_or_loss(member: Any) -> bool:
    """Tell whether only the names in a module's `forward` suggest which of the two it is."""
    is_module = inspect.isclass(member) and issubclass(member, nn.Module)
    return is_module and not _is_named_loss(member) and len(_required_inputs(member)) > 1


def requires_target(model: Any) -> bool:
    """Tell whether a model's `forward` cannot do without the labels, and so computes a loss."""
    return any(name in TARGET_NAMES and name != "y" for name in _required_inputs(model)[1:])


def _is_loss(module: type[nn.Module]) -> bool:
    if _is_named_loss(module):
        return True
    required = _required_inputs(module)
    if len(required) < 2:
        return False
    if module.__init__ is nn.Module.__init__ or _PREDICTION.search(required[0]):
        return True
    return bool(_TARGET.search(required[1])) and not _MODEL_INPUT.search(required[0])


def _is_named_loss(module: type[nn.Module]) -> bool:
    return issubclass(module, _Loss) or any(_LOSS_NAME.search(b.__name__) for b in module.__mro__)


def _required_inputs(module: Any) -> list[str]:
    """List the parameters without a default in the `forward` of a module or of its class."""
    required = [p for p in forward_parameters(module) if p.default is p.empty]
    return [each.name.lower() for each in required if each.kind is not each.KEYWORD_ONLY]
