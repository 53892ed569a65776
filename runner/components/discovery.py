"""Finding components and recipes: the built-in ones, installed plugins, and what the user names."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module, invalidate_caches
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from runner.errors import UserError

_GROUP = "runner.plugins"


@cache
def discover() -> None:
    import_module("runner.builtin")
    for plugin in entry_points(group=_GROUP):
        plugin.load()


def recipes() -> dict[str, Path]:
    """The files in each installed plugin's recipes/, by names like "flow/quickstart"."""
    found = {}
    for plugin in entry_points(group=_GROUP):
        spec = find_spec(plugin.module)
        for folder in (spec and spec.submodule_search_locations) or []:
            for path in sorted(Path(folder).glob("recipes/[!._]*.*")):
                found[f"{plugin.name}/{path.stem}"] = path
    return found


def plugin_path(name: str) -> Path | None:
    """Where a plugin is, if `name` is that of a file or of a package's folder."""
    path = Path(name).absolute()
    is_file = path.suffix == ".py" and path.is_file()
    return path if is_file or (path / "__init__.py").is_file() else None


def import_plugin(name: str) -> None:
    """Import a file, a package's folder or a module."""
    if path := plugin_path(name):
        # By name and from the search path, which is how a spawned worker finds it again.
        _search_in(path.parent)
        spec = find_spec(path.stem) if "." not in path.stem else None
        source = path if path.is_file() else path / "__init__.py"
        if not (spec and spec.origin and source.resolve() == Path(spec.origin).resolve()):
            raise UserError(
                f"--plugin {name}: its name has a dot or is another module's; rename it"
            )
        import_module(path.stem)
        return
    _search_in(Path.cwd())
    if not all(map(str.isidentifier, name.split("."))) or not _imports(name):
        raise UserError(f"--plugin {name}: there is no such Python file, package or module")


def import_dotted(name: str) -> Callable[..., Any]:
    """The class or function at a path like some_package.Lion."""
    parts = name.split(".")
    if not all(map(str.isidentifier, parts)):
        raise UserError(f"{name!r} is not a path like some_package.SomeClass")
    _search_in(Path.cwd())
    if not (_imports(".".join(parts[:-1])) or _imports(parts[0])):
        raise UserError(f"there is no module {parts[0]} to import {name} from")
    try:
        found = resolve_name(name)
    except AttributeError as error:
        raise UserError(str(error)) from None
    if not callable(found):
        raise UserError(f"{name} is not a class or function")
    factory: Callable[..., Any] = found
    return factory


def _imports(module: str) -> bool:
    """False if there is no such module. A fault inside one keeps its traceback."""
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        return False
    return True


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that its files hide no installed package
    invalidate_caches()
