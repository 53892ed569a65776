"""Finding plugins and their recipes: installed ones, those in ./plugins, and those of --plugin."""

import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from runner.components import registry
from runner.components.importing import (
    add_to_path,
    is_missing_module,
    location_of,
    module_name_for,
    plugin_path,
)
from runner.components.kinds import components_in, kind_of
from runner.components.registry import LOCAL_FOLDER, Component, plugin_of
from runner.console import warn
from runner.errors import UserError, describe_exception

_GROUP = "runner.plugins"
_DISTRIBUTION = "flownet-runner"


@dataclass(frozen=True)
class Plugin:
    """A plugin that has been imported, or has failed to.

    Args:
        name: The prefix of its components' qualified names.
        path: Its file or folder.
        is_local: Whether it is here only because it is in ./plugins.
        import_error: Why it could not be imported.
    """

    name: str
    module: str
    path: Path | None
    is_installed: bool = False
    is_local: bool = False
    import_error: str = ""

    def __str__(self) -> str:
        return self.name if self.is_installed or not self.path else display_path(self.path)


_plugins: dict[str, Plugin] = {}
_local_is_off: ContextVar[bool] = ContextVar("local_is_off", default=False)


def discover(named: Sequence[str] = (), local: bool = True) -> None:
    """Import the plugins that are not loaded yet, and unload local ones that no longer apply."""
    import_module("runner.builtin")
    for entry in installed_plugins():
        if _is_ours(entry):
            registry.builtin_plugins.add(entry.module)
        _load(entry.module, entry=entry)
    paths = local_paths() if local else []
    for plugin in plugins():
        if plugin.is_local and plugin.path not in paths:
            _unload(plugin)
    # Named ones first, so that ./plugins takes neither their names nor their neighbours'.
    stems = [path.stem for path in paths]
    for name in named:
        if name not in stems:
            _load_named(name)
    for path in paths:
        _load_local(path)
    for plugin in plugins():
        if plugin.import_error:
            warn(f"the plugin {plugin} is left out: {plugin.import_error}")


def plugins() -> list[Plugin]:
    return list(_plugins.values())


def source_of(component: Component) -> str:
    """Return the file or package that a component comes from, for messages."""
    return str(next((p for p in plugins() if p.name == component.plugin), component.plugin))


@contextmanager
def local_plugins_off(off: bool = True) -> Iterator[None]:
    """Keep ./plugins from being imported by anything inside the block."""
    earlier = _local_is_off.set(off or _local_is_off.get())
    try:
        yield
    finally:
        _local_is_off.reset(earlier)


def local_paths() -> list[Path]:
    entries = [] if _local_is_off.get() else sorted(Path(LOCAL_FOLDER).glob("[!._]*"))
    return [path for path in map(plugin_path, entries) if path]


def display_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


@cache
def installed_plugins() -> list[EntryPoint]:
    return sorted(entry_points(group=_GROUP), key=lambda entry: (not _is_ours(entry), entry.name))


def _is_ours(entry: EntryPoint) -> bool:
    return entry.dist is not None and entry.dist.name.replace("_", "-") == _DISTRIBUTION


def _load_local(path: Path) -> None:
    if any(entry.module == path.name and _is_ours(entry) for entry in installed_plugins()):
        return  # a checkout of runner shows the built-in plugins again
    if any(plugin.path == path for plugin in plugins()):
        return
    module = module_name_for(path)
    if module is None:
        warn(f"the plugin {display_path(path)} is left out: {_name_problem(path)}")
    elif plugin_of(module) in ("runner", *(p.name for p in plugins() if p.module != module)):
        warn(f"the plugin {display_path(path)} is left out: another has its name; rename it")
    else:
        _load(module, path, is_local=True)


def _load_named(name: str) -> None:
    path, module = plugin_path(name), None
    if path:
        module = module_name_for(path)
        if module is None:
            raise UserError(f"--plugin {name}: {_name_problem(path)}")
    elif all(map(str.isidentifier, name.split("."))):
        add_to_path(Path.cwd())
        module = name
    if module is None or not _load(module, path):
        raise UserError(f"--plugin {name}: there is no such Python file, package or module")


def _name_problem(path: Path) -> str:
    if "." in path.name.removesuffix(".py"):
        return "Python cannot import a name with a dot in it; rename it"
    return f"the name {path.stem} is another module's; rename it"


def _load(
    module: str, path: Path | None = None, entry: EntryPoint | None = None, is_local: bool = False
) -> bool:
    """Import a plugin and register its components. Return False if there is no such module."""
    key = entry.value if entry else module  # several entry points may lead into one module
    if key in _plugins:
        return True
    name, import_error, before = plugin_of(module), "", registry.components()
    try:
        _register_components(entry.load() if entry else import_module(module), name)
    except (Exception, SystemExit) as error:  # a script's argparse exits
        if is_missing_module(error, module) and not entry:
            return False
        registry.remove(lambda component: component.plugin == name and component not in before)
        import_error = describe_exception(error)
    if path is None and not (import_error and "." in module):  # its parent may be what is broken
        path = location_of(module)
    _plugins[key] = Plugin(name, module, path, entry is not None, is_local, import_error)
    return True


def _register_components(loaded: Any, plugin: str) -> None:
    if isinstance(loaded, ModuleType):
        found = [*components_in(loaded)]
        has_registered = any(component.plugin == plugin for component in registry.components())
        if not (found or has_registered or hasattr(loaded, "__all__")):
            found = [each for module in _modules_in(loaded) for each in components_in(module)]
    else:  # an entry point may name one class
        found = [(kind, loaded.__name__, loaded)] if (kind := kind_of(loaded)) else []
    known = registry.components()
    taken = {(other.kind, other.name) for other in known if other.plugin == plugin}
    for kind, name, member in found:  # an explicit `register` call wins over detection
        same_class = [other for other in known if other.factory is member]
        is_registered = any(other.plugin == plugin or other.name == name for other in same_class)
        if not is_registered and (kind, name) not in taken:
            registry.add(Component(kind, name, member, plugin))


def _modules_in(package: ModuleType) -> Iterator[ModuleType]:
    for module in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not module.name.startswith("_") and module.name != "setup":
            yield import_module(f"{package.__name__}.{module.name}")


def _unload(plugin: Plugin) -> None:
    """Unload a local plugin, since a program may move on to a folder with the same names."""
    del _plugins[plugin.module]
    registry.remove(lambda component: component.plugin == plugin.name)
    for module in [name for name in sys.modules if f"{name}.".startswith(f"{plugin.module}.")]:
        del sys.modules[module]
    assert plugin.path
    if str(plugin.path.parent) in sys.path:
        sys.path.remove(str(plugin.path.parent))


def recipes(named: Sequence[str] = (), local: bool = False) -> dict[str, Path]:
    """Find the files in each plugin package's recipes/, by names like "flow/quickstart"."""
    folders = {entry.name: location_of(entry.module) for entry in installed_plugins()}
    installed = {entry.module for entry in installed_plugins()}
    own = [*(local_paths() if local else []), *(plugin_path(n) or location_of(n) for n in named)]
    folders = {path.name: path for path in own if path and path.name not in installed} | folders
    return {
        f"{name}/{path.stem}": path
        for name, folder in folders.items()
        if folder
        for path in sorted(folder.glob("recipes/[!._]*.*"))
    }
