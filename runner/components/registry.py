"""Components by kind, plugin and name."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, overload

KINDS = (
    *("task", "model", "loss", "dataset", "metric"),
    *("optimizer", "scheduler", "strategy", "callback", "helper", "format", "command"),
)
#: The kinds that can belong to a task.
TASK_BOUND = ("model", "loss", "dataset", "metric")
#: The folder that is searched for plugins, in the working directory.
LOCAL_FOLDER = "plugins"

Factory = TypeVar("Factory", bound=Callable[..., Any])


@dataclass(frozen=True)
class Choice:
    """A component's name, with values for some of its parameters."""

    name: str
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def as_flags(self, slot: str) -> dict[str, Any]:
        return {slot: self.name} | {f"{slot}_{key}": v for key, v in self.parameters.items()}


@dataclass(frozen=True)
class Component:
    """Something that a flag or a first word can choose.

    Args:
        plugin: The module or package that offers it.
        declared_task: The task that it was registered for, if any.
        yields: Whether a plugin's component of the same name replaces it, with no clash.
        is_recognised: Whether it was found in its plugin, rather than registered.
    """

    kind: str
    name: str
    factory: Callable[..., Any]
    plugin: str
    declared_task: str | None = None
    yields: bool = False
    is_recognised: bool = False

    @property
    def is_stand_in(self) -> bool:
        """Whether it is there for any task that has none of its name, as torch's losses are."""
        return self.yields and not self.declared_task

    @property
    def qualified_name(self) -> str:
        return f"{self.plugin}.{self.name}"

    @property
    def names(self) -> set[str]:
        """All that choose it. Older checkpoints name a stand-in by its class's module path."""
        names = {self.name, self.qualified_name}
        if self.is_stand_in:
            names.add(f"{self.factory.__module__}.{_own_name(self.factory)}")
        return names


_components: dict[tuple[str, str, str], Component] = {}


@overload
def register(
    factory: Factory,
    *,
    kind: str | None = None,
    name: str | None = None,
    task: str | None = None,
    yields: bool = False,
) -> Factory: ...
@overload
def register(
    *,
    kind: str | None = None,
    name: str | None = None,
    task: str | None = None,
    yields: bool = False,
) -> Callable[[Factory], Factory]: ...
def register(
    factory: Any = None,
    *,
    kind: str | None = None,
    name: str | None = None,
    task: str | None = None,
    yields: bool = False,
) -> Any:
    """Offer a class, or a function that builds an object. It also works as a decorator.

    Args:
        factory: Its parameters become flags.
        kind: "model", "loss", "dataset", "metric", "optimizer", "scheduler", "strategy",
            "callback", "helper", "format", "task" or "command". Of a class, it is usually
            recognised.
        name: What users type; by default the factory's own name.
        task: The task that choosing it implies.
        yields: Give way to any other of the same name, so that adding it breaks nobody's plugin.
    """
    plugin = plugin_of(sys._getframe(1).f_globals.get("__name__", "__main__"))
    offer = partial(_register, kind=kind, name=name, task=task, plugin=plugin, yields=yields)
    return offer if factory is None else offer(factory)


def _register(
    factory: Factory,
    kind: str | None,
    name: str | None,
    task: str | None,
    plugin: str,
    yields: bool,
) -> Factory:
    from runner.components.kinds import kind_of  # which imports torch

    kind = kind or kind_of(factory)
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}")
    add(Component(kind, name or factory.__name__, factory, plugin, task, yields))
    return factory


def add(component: Component) -> None:
    key = (component.kind, component.plugin, component.name)
    holder = _components.get(key, component).factory
    # A notebook's cell that runs again makes a new class of the same name.
    if _own_name(holder) != _own_name(component.factory):
        raise ValueError(
            f"the {component.kind} name {component.name!r} is taken by {holder.__module__}"
        )
    _components[key] = component


def _own_name(factory: Callable[..., Any]) -> str:
    return getattr(factory, "__qualname__", "")


def remove(unwanted: Callable[[Component], bool]) -> None:
    for key in [key for key, component in _components.items() if unwanted(component)]:
        del _components[key]


def components(kind: str | None = None) -> list[Component]:
    """Oldest first: the core's, those of installed plugins, then the user's own."""
    return [component for component in _components.values() if kind in (None, component.kind)]


def plugin_of(module: str) -> str:
    return module.removeprefix(f"{LOCAL_FOLDER}.").partition(".")[0]


def task_of(component: Component) -> str | None:
    """The task that was declared, or the only one of its plugin, or that of a parent class."""
    if component.kind not in TASK_BOUND or component.is_stand_in:
        return None
    tasks = components("task")
    declared = component.declared_task or getattr(component.factory, "task", None)
    if any(declared == task.name for task in tasks):
        return declared
    beside = [task.name for task in tasks if task.plugin == component.plugin]
    if len(beside) == 1:
        return beside[0]
    ancestors = getattr(component.factory, "__mro__", ())[1:]
    parents = (other for other in components(component.kind) if other.factory in ancestors)
    return next(filter(None, map(task_of, parents)), None)
