"""Looking up a component by name, and explaining why a name is not found."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from runner.components.discovery import display_path, plugins, source_of
from runner.components.kinds import may_be_model_or_loss
from runner.components.registry import LOCAL_FOLDER, Component, components, task_of
from runner.console import notice
from runner.errors import UnknownComponent, UserError, nearest

_MAX_SOURCE_LENGTH = 2**22
_REQUIREMENTS = {
    "model": "nn.Module as a base, and a forward",
    "loss": "nn.Module as a base, and a forward",
    "dataset": "__len__ and __getitem__",
    "metric": "update(prediction, target) and compute()",
    "strategy": "take_step(step)",
    "callback": "an event of runner.Callback",
}


def named(kind: str, name: str, task: str | None = None) -> list[Component]:
    """List the components of a plain or qualified name. Those of `task` hide other tasks'."""
    matches = [component for component in components(kind) if name in component.names]
    if not matches and kind in ("model", "loss"):  # Its kind may have been guessed wrong.
        others = [c for c in components() if c.kind in ("model", "loss") and name in c.names]
        matches = [c for c in others if not c.is_builtin and may_be_model_or_loss(c.factory)]
    return _usable_in(task, matches) or matches


def candidates(kind: str, name: str, task: str | None = None) -> list[Component]:
    """List the components that win a name. More than one is a clash that the user must settle."""
    matches = named(kind, name, task)
    winners: dict[object, Component] = {}
    for component in matches:
        if component.precedence == min(match.precedence for match in matches):
            winners.setdefault(component.factory, component)  # one class counts once
    return list(winners.values())


def _usable_in(task: str | None, among: list[Component]) -> list[Component]:
    """Keep the components of this task, of the tasks that it derives from, and of no task."""
    if task is None:
        return among
    classes = [c.factory for c in components("task") if task in c.names]
    ancestors = [ancestor for each in classes for ancestor in getattr(each, "__mro__", [each])]
    family = [c.name for c in components("task") if c.factory in ancestors]
    return [component for component in among if task_of(component) in (None, *family)]


def notice_if_shadowing(kind: str, name: str, task: str | None = None) -> None:
    """Tell the user if a name means their plugin's component in place of a built-in one."""
    builtins = [component for component in named(kind, name, task) if component.is_builtin]
    hidden = min(builtins, key=lambda component: component.precedence, default=None)
    for winner in candidates(kind, name, task):
        if hidden and not winner.is_builtin and winner.factory is not hidden.factory:
            where, other = source_of(winner), hidden.qualified_name
            notice(f"The {kind} {name} is the one in {where}; the built-in one is {other}")


def is_same_choice(kind: str, first: object, second: object) -> bool:
    """Tell whether two names, plain or qualified, mean the same component."""
    if first == second or not (isinstance(first, str) and isinstance(second, str)):
        return first == second
    if first.removeprefix("__main__.") == second.removeprefix("__main__."):
        return True
    return any({first, second} <= c.names for c in components(kind))


def name_for(component: Component, task: str | None) -> str:
    """Return the shortest name that chooses a component."""
    meant = [c.factory for c in candidates(component.kind, component.name, task)]
    return component.name if meant == [component.factory] else component.qualified_name


def names(kind: str, task: str | None) -> list[str]:
    """List the names of this kind that a run of the task can choose from."""
    usable = [c for c in _usable_in(task, components(kind)) if c in candidates(kind, c.name, task)]
    return sorted({name_for(component, task) for component in usable})


def find(
    kind: str, name: str, context: str, task: str | None = None, is_users: bool = True
) -> Component:
    """Return the one component of that name, or raise an error that starts with `context`.

    `is_users` says that the user wrote the name, rather than a default, recipe or checkpoint.
    """
    found = candidates(kind, name, task)
    if len(found) > 1:
        sources = " and in ".join(map(source_of, found))
        qualified = " or ".join(component.qualified_name for component in found)
        raise UserError(f"{context}: there is a {kind} {name} in {sources}; choose {qualified}")
    # A built-in must not silently replace the component of a plugin that failed to import.
    if not found or (is_users and found[0].precedence > 0 and name == found[0].name):
        refuse_broken(name, context, may_be_function=not found or kind != "task")
    if not found:
        advice = _advice(kind, name, task, is_users)
        raise UnknownComponent(f"{context}: there is no {kind} named {name!r}; {advice}")
    return found[0]


def refuse_broken(name: str, context: str, may_be_function: bool = True) -> None:
    """Raise the import error of a plugin that failed to load, if it seems to define `name`."""
    keywords = "class|def" if may_be_function else "class"
    for plugin in plugins():
        if not plugin.import_error:
            continue
        if name.startswith(f"{plugin.name}.") or _file_defining(name, [plugin.path], keywords):
            problem = f"{name} is in the plugin {plugin}, which is broken"
            raise UserError(f"{context}: {problem}: {plugin.import_error}")


def _advice(kind: str, name: str, task: str | None, is_users: bool) -> str:
    call = f"runner.register({name}, kind={kind!r})"
    for other in components():
        if other.name == name:
            is_doubtful = {kind, other.kind} <= {"model", "loss", "helper"}
            is_own = any(p.name == other.plugin and not p.is_installed for p in plugins())
            fix = f"; if that is wrong, call {call} there" if is_doubtful and is_own else ""
            return f"{name} in {source_of(other)} is taken for a {other.kind}{fix}"
    loaded = [plugin.path for plugin in plugins() if plugin.path and not plugin.is_installed]
    file = _file_defining(name, [*loaded, Path(LOCAL_FOLDER)])
    if file and any(file.resolve().is_relative_to(path) for path in loaded):
        ways = []
        if kind in _REQUIREMENTS:
            ways.append(f"a {kind} is a public class with {_REQUIREMENTS[kind]}")
        if kind != "metric":
            ways.append(f"to offer something else that builds one, call {call}")
        return f"{display_path(file)} has that name, but does not offer it: {'; '.join(ways)}"
    if file:
        path = display_path(file)
        return f"{path} has that name, but was not loaded: add --plugin {path}"
    known = names(kind, task)
    if is_users and (match := nearest(name, [*known, *names(kind, None)])):
        return f"did you mean {match}?"
    listed = f"choose from {', '.join(known)}, or " if known else ""
    return f"{listed}put your own in ./{LOCAL_FOLDER} or name its file with --plugin"


def _file_defining(
    name: str, paths: Iterable[Path | None], words: str = "class|def"
) -> Path | None:
    """Find the first file under `paths` that seems to define `name`. It may not parse."""
    escaped = re.escape(name)
    pattern = re.compile(rf"""\b({words})\s+{escaped}\b|\bname\s*=\s*["']{escaped}["']""")
    for path in filter(None, paths):
        files = [path] if path.is_file() else sorted(path.rglob("[!.]*.py"))
        for file in files:
            with suppress(OSError), file.open(encoding="utf-8", errors="replace") as source:
                if pattern.search(source.read(_MAX_SOURCE_LENGTH).replace("\0", "")):
                    return file
    return None
