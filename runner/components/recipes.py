"""Recipes: the config files that come with plugins."""

from collections.abc import Sequence
from pathlib import Path

from runner.components.discovery import installed_plugins, local_paths
from runner.components.importing import location_of, plugin_path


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
