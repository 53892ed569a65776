"""Components by kind and name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

KINDS = ("task", "model", "loss", "dataset", "optimizer", "scheduler", "metric", "callback")

Factory = TypeVar("Factory", bound=Callable[..., Any])

_registered: dict[str, dict[str, Callable[..., Any]]] = {kind: {} for kind in KINDS}


@dataclass(frozen=True)
class Choice:
    """A component's name, with values for some of its parameters."""

    name: str
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def as_flags(self, slot: str) -> dict[str, Any]:
        return {slot: self.name} | {f"{slot}_{key}": v for key, v in self.parameters.items()}


def register(factory: Factory, *, kind: str, name: str | None = None) -> Factory:
    """Make a class, or a function that builds an object, available to the slots of a kind.

    Args:
        factory: Its parameters become flags.
        kind: "model", "loss", "dataset", "optimizer", "scheduler", "metric", "callback" or "task".
        name: What users type; by default the factory's own name.
    """
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}")
    name = name or factory.__name__
    holder = _registered[kind].setdefault(name, factory)
    if holder is not factory:
        raise ValueError(f"the {kind} name {name!r} is taken by {holder.__module__}")
    return factory


def registered(kind: str) -> Mapping[str, Callable[..., Any]]:
    return _registered[kind]
