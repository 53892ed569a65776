"""Importing the user's code through `sys.path`, so that spawned workers can import it too."""

import sys
from collections.abc import Callable
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from runner.components.registry import LOCAL_FOLDER
from runner.errors import UserError


def plugin_path(name: str | Path) -> Path | None:
    """Return the absolute path if `name` is a Python file or a package's folder, else None."""
    try:
        path = Path(name).expanduser().absolute()
        if path.suffix == ".py" and path.is_file():
            return path.parent.resolve() / path.name
        return path.resolve() if (path / "__init__.py").is_file() else None
    except (OSError, RuntimeError):  # a name that is too long, or an unknown user's home
        return None


def module_name_for(path: Path) -> str | None:
    """Return the module name that imports this path, or None if other modules hide it."""
    stem = path.stem if path.is_file() else path.name
    if "." in stem:
        return None
    add_to_path(path.parent)
    names = [stem]
    if path.parent.name == LOCAL_FOLDER:  # There, datasets.py may share a library's name.
        add_to_path(path.parent.parent)
        names.append(f"{LOCAL_FOLDER}.{stem}")
    return next((name for name in names if location_of(name) == path.resolve()), None)


def location_of(module: str) -> Path | None:
    """Find a module's file or a package's folder. Only its parent packages are imported."""
    try:
        spec = find_spec(module)
    except (ImportError, ValueError):
        return None
    if not (spec and spec.origin and spec.has_location):
        return None
    origin = Path(spec.origin)
    return (origin.parent if spec.submodule_search_locations else origin).resolve()


def import_dotted(name: str) -> Callable[..., Any]:
    """Import the class or function at a dotted path, such as some_package.Lion."""
    parts = name.split(".")
    if name.endswith(".py"):
        raise UserError(f"this takes a class's name; its file goes after --plugin: --plugin {name}")
    if not all(map(str.isidentifier, parts)):
        raise UserError(f"{name!r} is not a path like some_package.SomeClass")
    add_to_path(Path.cwd())
    if not (_try_import(".".join(parts[:-1])) or _try_import(parts[0])):
        raise UserError(f"there is no module {parts[0]} to import {name} from")
    try:
        found = resolve_name(name)
    except AttributeError as error:
        raise UserError(str(error)) from None
    if not callable(found):
        raise UserError(f"{name} is not a class or function")
    return found


def _try_import(module: str) -> bool:
    """Import a module. Return False if it does not exist; an error inside it is raised."""
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        if not is_missing_module(error, module):
            raise
        return False
    return True


def is_missing_module(error: BaseException, module: str) -> bool:
    """Tell whether an error says that `module` itself is missing, not one of its imports."""
    return isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")


def add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that its files hide no installed package
    invalidate_caches()
