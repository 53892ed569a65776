"""Reading config files and recipes, with what they extend, into layers."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.components.discovery import recipes
from runner.config.config import Layer
from runner.config.flatten import flattened
from runner.config.options import PLUGIN_FLAGS
from runner.config.parsers import parse_file
from runner.config.resolve import STAGES, resolve_options
from runner.console import warn
from runner.errors import UserError, error_context, nearest

#: The version of config.yaml. A file without the key `format` is of the first.
FORMAT = 1
_MAX_FILES = 100
#: A value such as Hydra's ${data.size}, among quoted values.
_INTERPOLATION = re.compile(r"'(\$\{[\w.:]+\})'")


def with_config_files(layers: Sequence[Layer]) -> list[Layer]:
    """Return `layers`, preceded by a layer for each file that their `--config` names."""
    options = resolve_options(layers, only=("config", *PLUGIN_FLAGS))
    known = recipes(options.plugin, local=not options.no_local_plugins) if options.config else {}
    files: list[Layer] = []

    def add_file(name: str, base: Path, named_by: str, chain: tuple[Path, ...]) -> None:
        """Add the layers of the files that this one extends, and then its own."""
        path, source = _locate(name, base, named_by, known)
        if path.resolve() in chain:
            raise UserError(f"{named_by} {name}: these files extend each other in a circle")
        if len(files) + len(chain) >= _MAX_FILES:
            raise UserError(f"{named_by} {name}: over the limit of {_MAX_FILES} config files")
        values = read_config(path, source)
        parents = values.pop("extends", None) or []
        if not isinstance(parents, list | tuple):
            parents = [parents]
        for parent in parents:
            add_file(str(parent), path.parent, f"{source}: extends", (*chain, path.resolve()))
        is_recipe = path in known.values()
        files.append(Layer(source, values, plugin=path.parents[1].name if is_recipe else None))

    for name in options.config:
        add_file(name, Path(), "--config", ())
    return [*files, *layers]


def default_folder(config_names: Sequence[str]) -> Path:
    """Return the run's folder when --save is not given, such as work/quickstart."""
    return Path("work", "_".join(Path(name).stem for name in config_names))


def read_config(path: Path, source: str) -> dict[str, Any]:
    """Read one file's values by flag name. The keys `extends` and `stages` are among them."""
    with error_context(source):
        values = flattened(parse_file(path))
        if not values:
            raise UserError("it holds no settings")
        version = str(values.pop("format", FORMAT))
        if not version.isdecimal() or int(version[:9]) > FORMAT:
            raise UserError(f"its format ({version}) is newer than this runner's ({FORMAT})")
        if reference := _INTERPOLATION.search(repr(values)):
            warn(f"{source}: {reference[1]} stays text, since configs have no interpolation")
        if "config" in values:
            raise UserError("a file builds on another with `extends`, not with `config`")
        if isinstance(values.get(STAGES), list | tuple):
            values[STAGES] = [flattened(stage) for stage in values[STAGES]]
    return values


def _locate(name: str, base: Path, named_by: str, known: Mapping[str, Path]) -> tuple[Path, str]:
    path = base / os.path.expanduser(name)  # noqa: PTH111 (Path's raises at an unknown user)
    if os.path.isfile(path):  # noqa: PTH113 (Path's raises at a name that is too long)
        return path, str(path)
    if name in known:
        return known[name], name
    match = nearest(name, known)
    advice = f"did you mean {match}?" if match else f"the recipes are {', '.join(known)}"
    raise UserError(f"{named_by} {name}: there is no such file or recipe; {advice}")
