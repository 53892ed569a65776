import ast
import subprocess
import sys
from pathlib import Path

import pytest

import runner

ROOT = Path(__file__).resolve().parents[1]
PLUGINS = sorted(path.name for path in (ROOT / "plugins").glob("runner_*"))


def imports(folder):
    """(module, name) for each import in the folder; name is None for `import module`."""
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_bytes()))):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)


def test_the_core_imports_no_plugin():
    assert not [m for m, _ in imports("runner") if m.startswith(("runner_", "plugins"))]


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_imports_only_public_names(plugin):
    for module, name in imports(f"plugins/{plugin}"):
        package = module.split(".")[0]
        assert package == plugin or package not in PLUGINS
        if package == "runner":
            assert module == "runner" and name in (None, *runner.__all__)


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("components", ("config", "engine", "callbacks", "sweeps", "cli")),
        ("config", ("engine", "callbacks", "sweeps", "cli")),
        ("callbacks", ("engine", "sweeps", "cli")),
        ("engine", ("export", "sweeps", "cli")),
        ("sweeps", ("cli",)),
        ("export", ("cli",)),
    ],
)
def test_imports_run_one_way(package, forbidden):
    prefixes = tuple(f"runner.{name}" for name in forbidden)
    assert not [m for m, _ in imports(f"runner/{package}") if m.startswith(prefixes)]


def test_the_public_names_exist_and_load_lazily():
    assert all(callable(getattr(runner, name)) for name in runner.__all__)
    script = "import sys, runner, runner.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
