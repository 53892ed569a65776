"""The config parsers' limits on time and memory."""

import time
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner import UserError
from runner.config.parsers import parse_file


def cpu_seconds(path):
    """Measure the CPU time of parsing a file, which a busy machine does not inflate."""
    start = time.process_time()
    with suppress(UserError):
        parse_file(Path(path))
    return time.process_time() - start


@pytest.mark.parametrize("ending", [".yaml", ".toml", ".json"])
@pytest.mark.parametrize("run", [" ", "\t", "-", '"', "{", ",a", '\\"', ",'"])
def test_long_repetitive_text_is_parsed_quickly(ending, run):
    Path(f"long{ending}").write_text(f"name: a{run * 60_000}b")
    assert cpu_seconds(f"long{ending}") < 3


@pytest.mark.parametrize("line", ["KEY = 1", "[KEY]", "[[ KEY ]]", "a = {b = 1, KEY = 1}"])
@pytest.mark.parametrize("part", ["a", ' "a\\"" ', "'#'"])
def test_a_toml_key_with_too_many_parts_is_refused(line, part):
    Path("a.toml").write_text(line.replace("KEY", ".".join([part] * 32)))
    assert parse_file(Path("a.toml"))
    Path("a.toml").write_text(line.replace("KEY", ".".join([part] * 2000)))
    with pytest.raises(UserError, match="line 1 has a key of over 32 dotted parts"):
        parse_file(Path("a.toml"))


@given(st.lists(st.floats(allow_nan=False), min_size=40, max_size=60))
def test_a_toml_list_of_floats_is_not_taken_for_a_dotted_key(numbers):
    Path("a.toml").write_text(f"a = {numbers}")
    assert parse_file(Path("a.toml")) == {"a": numbers}
