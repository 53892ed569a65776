"""`runner list`, and the commands that plugins add."""

from pathlib import Path

import pytest

from sample_plugins import COMMANDS
from support import QUICK, result, write_plugin


@pytest.fixture(autouse=True)
def plugin(isolated):
    write_plugin(COMMANDS)


def test_list_shows_task_source_and_first_line(cli):
    rows = [" ".join(line.split()) for line in cli("list").out.splitlines()]
    assert "Mine any plugins/mine.py Stands still." in rows
    assert "MpiSintel flow runner_flow One pass of MPI-Sintel." in rows
    assert "count any plugins/mine.py Count things." in rows
    assert "MpiSintel" not in cli("list losses").out
    assert "Mine" not in cli("list model --no_local_plugins").out
    assert "choose from task, model" in cli.refusal("list nets")


def test_a_function_signature_defines_the_command_line(cli):
    screen = cli.attempt("count 1e3 a b --top 7 --quiet")
    assert (screen.status, screen.out) == (7, f"{(1000, (Path('a'), Path('b')), 7, True)}\n")
    help_text = " ".join(cli("count --help").out.split())
    assert help_text.startswith("usage: runner count FIRST [FILES ...] [--flag")
    assert "FILES Where to look. --top INT How many. (default: 3)" in help_text
    assert "Count things." in cli("--help").out


def test_a_command_passes_flags_on_to_a_run(cli):
    cli("train there", QUICK, "--optimizer_betas 0.5,0.9 --plugin support")
    assert result("there")["samples"] == 3


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("count", "usage: runner count FIRST"),
        ("train a b", "usage: runner train NAME"),
        ("count x", "FIRST: expected a whole number; got x"),
        ("count 1 --tpo 2", "did you mean --top?"),
        ("count 1 --top", "--top: expected a whole number; got nothing"),
        ("cuont", "did you mean count?"),
        ("chek", "did you mean check?"),
        ("completion csh", "usage: runner completion bash|zsh|fish"),
    ],
)
def test_bad_command_arguments_are_refused(cli, line, cause):
    assert cause in cli.refusal(line)
