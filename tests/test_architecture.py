"""The files, functions and import levels that the developers' pages name are those of the code."""

import ast
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = {
    name: (ROOT / "docs" / name).read_text(encoding="utf-8")
    for name in ("architecture.md", "development.md")
}


@pytest.mark.parametrize("page", PAGES)
def test_the_paths_exist(page):
    paths = re.findall(r"`((?:runner|plugins|tests|docs|benchmarks)/[^` ]*)`", PAGES[page])
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES)
def test_each_name_is_defined_in_the_file_that_follows_it(page):
    mentions = re.findall(r"`([\w.]+)`\s+in\s+`(\S+\.py)`", PAGES[page])
    assert mentions
    for dotted_name, path in mentions:
        node = ast.parse((ROOT / path).read_bytes())
        for name in dotted_name.split("."):
            node = definitions_in(node).get(name)
            assert node, f"{path} does not define {dotted_name}"


def definitions_in(owner):
    found = {}
    for node in owner.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign):
            found[ast.unparse(node.targets[0])] = node
    return found


def test_the_layout_table_has_the_levels_that_imports_must_follow():
    table = PAGES["architecture.md"].split("| in `runner/` | job |\n")[1].split("\n\n")[0]
    rows = [re.findall(r"`(.*?)`", line.split("|")[1]) for line in table.splitlines()[1:]]
    assert all((ROOT / "runner" / path).exists() for row in rows for path in row)
    layers = runpy.run_path(str(ROOT / "tests" / "test_layering.py"))["LAYERS"]
    assert [{Path(path).stem for path in row} for row in rows] == [set(x.split()) for x in layers]
