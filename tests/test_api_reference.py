"""docs/reference/api.md is current, and describes every public name, member and hook."""

import importlib
import inspect
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import runner

ROOT = Path(__file__).resolve().parents[1]
PAGE = (ROOT / "docs" / "reference" / "api.md").read_text(encoding="utf-8")
ENTRIES = dict(re.findall(r"^### `(.*?)`\n(.*?)(?=^###? )", PAGE, re.DOTALL | re.MULTILINE))


@pytest.fixture
def generator():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs" / "make_api_reference.py")))


def test_the_page_is_current(generator):
    assert generator.make_page() == PAGE, "run `make docs`"


def test_every_public_name_and_member_is_on_the_page():
    assert [name for name in runner.__all__ if f"`runner.{name}`" not in PAGE] == []
    for full_name, text in ENTRIES.items():
        module, _, name = full_name.rpartition(".")
        value = getattr(importlib.import_module(module), name)
        if inspect.isclass(value):
            old_names = getattr(value, "renamed_parameters", ())
            covered = {"renamed_parameters", *old_names, *dir(value.__base__)}
            for member in vars(value).keys() - covered:
                assert member.startswith("_") or re.search(rf"- `(with )?{member}\b", text), member


def test_every_protocol_of_hooks_is_on_the_page():
    for file in [ROOT / "runner" / "hooks.py", *ROOT.glob("plugins/*/hooks.py")]:
        names = re.findall(r"^class (\w+)\(Protocol\)", file.read_text("utf-8"), re.MULTILINE)
        assert names and set(names) <= {entry.rpartition(".")[2] for entry in ENTRIES}


@pytest.mark.parametrize(
    "member",
    ["def size(self): ...", "size: int", "size = 1", "def __init__(self): self.size = 1"],
)
def test_a_member_without_a_description_is_refused(generator, member):
    text = f'class Box:\n    """A box."""\n    {member}\n'
    source = generator.Source(text, generator.ast.parse(text))
    with pytest.raises(generator.Undocumented, match=r"Box\.size"):
        list(generator.class_members(source, source.tree.body[0], {}))
