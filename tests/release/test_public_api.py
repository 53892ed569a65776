"""Every name, keyword and flag of a release still works. Additions pass, and removals fail."""

import json
from pathlib import Path

import pytest

from release.public_api import broken_calls, public_flags, public_names
from runner.components.lookup import find, is_same_choice

LISTINGS = sorted(Path(__file__).parent.glob("*/public_api.json"))


@pytest.fixture(params=LISTINGS, ids=lambda path: path.parent.name)
def released(request):
    return json.loads(request.param.read_text())


def test_public_names_take_the_arguments_that_they_took(released):
    current = public_names()
    assert [name for name in released["names"] if name not in current] == []
    faults = {name: broken_calls(was, current[name]) for name, was in released["names"].items()}
    assert {name: found for name, found in faults.items() if found} == {}


def test_components_commands_and_recipes_keep_their_flags(released):
    current = public_flags()
    assert [owner for owner in released["flags"] if owner not in current] == []
    gone = {
        owner: set(flags.split()) - set(current[owner].split())
        for owner, flags in released["flags"].items()
    }
    assert {owner: flags for owner, flags in gone.items() if flags} == {}


def test_module_paths_in_checkpoints_name_their_components(released):
    for path, meant in released["stored_paths"].items():
        kind, name = meant.split()
        assert find(kind, path, path) == find(kind, name, name)
        assert is_same_choice(kind, path, name)


@pytest.mark.parametrize(
    ("current", "faults"),
    [
        ("a b= * c=", []),
        ("a= b= d= * c= e=", []),
        ("a b= c=", []),
        ("a b=", ["c is gone"]),
        ("a b * c=", ["b is now required"]),
        ("a d= b= * c=", ["b has moved"]),
        ("a * b= c=", ["b has moved"]),
        ("a b= * c= d", ["d is new and has no default"]),
        (None, ["it can no longer be called"]),
    ],
)
def test_only_changes_that_break_a_call_count(current, faults):
    assert broken_calls("a b= * c=", current) == faults
