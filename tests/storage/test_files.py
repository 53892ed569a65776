from pathlib import Path

import pytest

from runner import UserError, atomic_write
from runner.storage.files import link, write_text


def test_a_failed_write_leaves_only_the_old_file():
    write_text(Path("a"), "old")
    with pytest.raises(ZeroDivisionError), atomic_write(Path("a")) as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("a", "old")]


def test_an_unwritable_path_is_a_user_error():
    write_text(Path("a"), "a file")
    with pytest.raises(UserError, match="cannot write a/b"):
        write_text(Path("a/b"), "text")


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_an_alias_keeps_its_contents_when_the_source_is_rewritten(has_hard_links, monkeypatch):
    def refuse(*_):
        raise PermissionError

    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    write_text(Path("latest"), "first")
    link(Path("latest"), Path("best"))
    link(Path("latest"), Path("best"))
    write_text(Path("latest"), "second")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {
        "best": "first",
        "latest": "second",
    }
