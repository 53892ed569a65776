"""The registry: every component that has been found, by kind, plugin and name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from runner.hooks import ComponentHooks, hooks_of

KINDS = (
    *("task", "model", "loss", "dataset", "metric"),
    *("optimizer", "scheduler", "strategy", "callback", "helper", "format", "command"),
)
#: The kinds that can belong to a task.
TASK_BOUND = ("model", "loss", "dataset", "metric")
#: The folder that is searched for plugins, in the working directory.
LOCAL_FOLDER = "plugins"
#: The plugins that come with runner. Discovery adds the task plugins.
builtin_plugins = {"runner", "torch"}


@dataclass(frozen=True)
class Component:
    """A class or function that a flag or a command name can choose.

    Args:
        plugin: The module or package that provides it.
        declared_task: The task that it was registered for, if any.
        yields: Whether it loses to any other component of the same name.
    """

    kind: str
    name: str
    factory: Callable[..., Any]
    plugin: str
    declared_task: str | None = None
    yields: bool = False

    @property
    def is_builtin(self) -> bool:
        return plugin_of(self.plugin) in builtin_plugins

    @property
    def suits_any_task(self) -> bool:
        """Whether it is a general fallback, such as torch's losses and the core's metrics."""
        is_core = plugin_of(self.plugin) in ("runner", "torch")
        return (is_core or self.yields) and not self.declared_task

    @property
    def precedence(self) -> int:
        """The rank in a clash of names, where the lowest wins: a user's plugin beats a built-in."""
        if self.yields:
            return 3
        if not self.is_builtin:
            return 0
        return 2 if self.suits_any_task else 1

    @property
    def qualified_name(self) -> str:
        return f"{self.plugin}.{self.name}"

    @property
    def names(self) -> set[str]:
        """Every name that chooses it. Older checkpoints name some by their module path."""
        names = {self.name, self.qualified_name}
        if self.is_builtin or self.suits_any_task:
            names.add(f"{self.factory.__module__}.{_class_name(self.factory)}")
        return names


_components: dict[tuple[str, str, str], Component] = {}


def add(component: Component) -> None:
    """Add a component. One plugin may not use a name for two different classes."""
    key = (component.kind, component.plugin, component.name)
    holder = _components.get(key, component).factory
    # A notebook's cell that runs again makes a new class of the same name.
    if _class_name(holder) != _class_name(component.factory):
        raise ValueError(
            f"the {component.kind} name {component.name!r} is taken by {holder.__module__}"
        )
    _components[key] = component


def _class_name(factory: Callable[..., Any]) -> str:
    return getattr(factory, "__qualname__", "")


def remove(unwanted: Callable[[Component], bool]) -> None:
    for key in [key for key, component in _components.items() if unwanted(component)]:
        del _components[key]


def components(kind: str | None = None) -> list[Component]:
    """List the components, oldest first: the core's, installed plugins', then the user's."""
    return [component for component in _components.values() if kind in (None, component.kind)]


def plugin_of(module: str) -> str:
    """Return the name of the plugin that a module belongs to."""
    return module.removeprefix(f"{LOCAL_FOLDER}.").partition(".")[0]


def task_of(component: Component) -> str | None:
    """Return a component's task: the declared one, its plugin's only one, or a parent class's."""
    if component.kind not in TASK_BOUND or component.suits_any_task:
        return None
    tasks = components("task")
    declared = component.declared_task or hooks_of(component.factory, ComponentHooks).task
    if any(declared == task.name for task in tasks):
        return declared
    in_same_plugin = [task.name for task in tasks if task.plugin == component.plugin]
    if len(in_same_plugin) == 1:
        return in_same_plugin[0]
    ancestors = getattr(component.factory, "__mro__", ())[1:]
    parents = (other for other in components(component.kind) if other.factory in ancestors)
    return next(filter(None, map(task_of, parents)), None)
