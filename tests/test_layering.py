"""The rules for imports: one way between packages, no cycles, and plugins use the public API."""

import ast
import subprocess
import sys
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import runner

ROOT = Path(__file__).resolve().parents[1]
PLUGINS = sorted(path.name for path in (ROOT / "plugins").glob("runner_*"))
#: The core from the bottom up. A package imports only from its own layer and from those before.
LAYERS = (
    "errors compat introspection console progress storage",
    "samples inputs outputs strategy hooks task runtime",
    "vision components",
    "config",
    "callbacks checkpoint",
    "builtin trackers model optim",
    "data reports",
    "engine checks",
    "keywords api export predict sweeps comparison",
    "cli",
    "__main__",
)


@cache
def import_graph():
    """Map each module to the project's modules that it imports, inside functions too."""
    files = {}
    for folder in (ROOT / "runner", *(ROOT / "plugins" / name for name in PLUGINS)):
        for file in folder.rglob("*.py"):
            parts = file.relative_to(folder.parent).with_suffix("").parts
            files[".".join(parts).removesuffix(".__init__")] = file
    graph = {module: set() for module in files}
    for module, file in files.items():
        for imported, name in imports_in(file):
            target = f"{imported}.{name}" if f"{imported}.{name}" in files else imported
            if target in files:
                graph[module].add(target)
    return graph


def imports_in(file):
    """Yield (module, name) for each import. The name is None for `import module`."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from ((node.module, alias.name) for alias in node.names)


def find_cycle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_no_modules_import_each_other_in_a_cycle():
    graph = import_graph()
    assert find_cycle(graph) is None
    assert find_cycle(graph | {"runner.errors": {"runner.engine.run"}})


def test_imports_run_one_way_between_the_core_s_packages():
    layer = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
    upward = [
        (module, imported)
        for module, targets in import_graph().items()
        if module.startswith("runner.")
        for imported in targets
        if imported == "runner" or layer[imported.split(".")[1]] > layer[module.split(".")[1]]
    ]
    assert upward == []


def test_the_core_imports_no_plugin():
    files = list((ROOT / "runner").rglob("*.py"))
    modules = [module for file in files for module, _ in imports_in(file)]
    assert modules and not [m for m in modules if m.startswith(("runner_", "plugins"))]


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_imports_only_public_names(plugin):
    for file in (ROOT / "plugins" / plugin).rglob("*.py"):
        for module, name in imports_in(file):
            package = module.split(".")[0]
            assert package == plugin or package not in PLUGINS
            if package == "runner":
                assert module == "runner" and name in (None, *dir(runner))


def test_the_public_names_exist_and_load_lazily():
    assert all(callable(getattr(runner, name)) for name in runner.__all__)
    script = "import sys, runner, runner.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
