"""From a name that someone typed to one component, or to the reason why there is none."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from runner.components.discovery import plugins, shown, source_of
from runner.components.registry import LOCAL_FOLDER, Component, components, task_of
from runner.errors import UnknownComponent, UserError, nearest

_LONGEST_SOURCE = 2**22
_MARKS = {
    "model": "nn.Module as a base, and a forward",
    "loss": "nn.Module as a base, and a forward",
    "dataset": "__len__ and __getitem__",
    "metric": "update(prediction, target) and compute()",
    "strategy": "take_step(step)",
    "callback": "an event of runner.Callback",
}


def candidates(kind: str, name: str, task: str | None = None) -> list[Component]:
    """What a plain or a qualified name may mean. Another task's components come last."""
    named = [c for c in components(kind) if name in c.names]
    fitting = _fitting(named, task) or named
    best = [c for c in fitting if not c.yields] or fitting
    return list({c.factory: c for c in reversed(best)}.values())[::-1]  # one class counts once


def _fitting(among: list[Component], task: str | None) -> list[Component]:
    """Those of this task, of the tasks that it derives from, and of none."""
    if task is None:
        return among
    classes = [c.factory for c in components("task") if task in c.names]
    ancestors = [ancestor for each in classes for ancestor in getattr(each, "__mro__", [each])]
    family = [c.name for c in components("task") if c.factory in ancestors]
    return [component for component in among if task_of(component) in (None, *family)]


def is_same_choice(kind: str, first: object, second: object) -> bool:
    """Also true of a plain name and a qualified one that settles its clash."""
    if first == second or not (isinstance(first, str) and isinstance(second, str)):
        return first == second
    if first.removeprefix("__main__.") == second.removeprefix("__main__."):
        return True
    return any({first, second} <= c.names for c in components(kind))


def name_for(component: Component, task: str | None) -> str:
    """The shortest name that chooses it."""
    meant = [c.factory for c in candidates(component.kind, component.name, task)]
    return component.name if meant == [component.factory] else component.qualified_name


def names(kind: str, task: str | None) -> list[str]:
    """What can be chosen in a run of this task."""
    usable = [c for c in _fitting(components(kind), task) if c in candidates(kind, c.name, task)]
    return sorted({name_for(component, task) for component in usable})


def find(
    kind: str, name: str, context: str, task: str | None = None, is_typed: bool = True
) -> Component:
    """The one component of that name, or an error that starts with `context`."""
    found = candidates(kind, name, task)
    if len(found) == 1:
        if found[0].yields and name == found[0].name:  # it must not stand in unnoticed
            refuse_broken(name, context)
        return found[0]
    if found:
        sources = " and in ".join(map(source_of, found))
        qualified = " or ".join(component.qualified_name for component in found)
        raise UserError(f"{context}: there is a {kind} {name} in {sources}; choose {qualified}")
    refuse_broken(name, context)
    raise UnknownComponent(
        f"{context}: there is no {kind} named {name!r}; {_advice(kind, name, task, is_typed)}"
    )


def refuse_broken(name: str, context: str) -> None:
    """If `name` is something of a plugin that could not be imported, say why it could not."""
    for plugin in plugins():
        files = _python_files(plugin.path)  # which are listed only if they are read
        if plugin.fault and (name.startswith(f"{plugin.name}.") or _definer(name, files)):
            raise UserError(
                f"{context}: {name} is in the plugin {plugin}, which is broken: {plugin.fault}"
            )


def _advice(kind: str, name: str, task: str | None, is_typed: bool) -> str:
    call = f"runner.register({name}, kind={kind!r})"
    for other in components():
        if other.name == name:
            is_doubtful = {kind, other.kind} <= {"model", "loss", "helper"}
            is_own = any(p.name == other.plugin and not p.is_installed for p in plugins())
            cure = f"; if that is wrong, call {call} there" * (is_doubtful and is_own)
            return f"{name} in {source_of(other)} is taken for a {other.kind}{cure}"
    loaded = [plugin.path for plugin in plugins() if plugin.path and not plugin.is_installed]
    file = _definer(
        name, [f for path in (*loaded, Path(LOCAL_FOLDER)) for f in _python_files(path)]
    )
    if file and any(file.resolve().is_relative_to(path) for path in loaded):
        ways = [f"a {kind} is a public class with {_MARKS[kind]}"] if kind in _MARKS else []
        ways += [f"to offer something else that builds one, call {call}"] * (kind != "metric")
        return f"{shown(file)} has that name, but does not offer it: {'; '.join(ways)}"
    if file:
        return f"{shown(file)} has that name, but was not loaded: add --plugin {shown(file)}"
    known = names(kind, task)
    if is_typed and (match := nearest(name, [*known, *names(kind, None)])):
        return f"did you mean {match}?"
    listed = f"choose from {', '.join(known)}, or " * bool(known)
    return f"{listed}put your own in ./{LOCAL_FOLDER} or name its file with --plugin"


def _python_files(path: Path | None) -> Iterator[Path]:
    if path:
        yield from [path] if path.is_file() else sorted(path.rglob("[!.]*.py"))


def _definer(name: str, files: Iterable[Path]) -> Path | None:
    """The first file that seems to define or register the name. As text, since it may not parse."""
    word = re.escape(name)
    pattern = re.compile(rf"""\b(class|def)\s+{word}\b|\bname\s*=\s*["']{word}["']""")
    for file in files:
        try:
            with file.open(encoding="utf-8", errors="replace") as source:
                if pattern.search(source.read(_LONGEST_SOURCE).replace("\0", "")):
                    return file
        except OSError:
            continue
    return None
