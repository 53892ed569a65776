"""Output to a stdout that is full, closed or not UTF-8."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from runner.cli import main
from runner_flow.models import TinyFlow
from support import LATEST, QUICK

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")


def in_shell(command, **environment):
    line = f'"{sys.executable}" -m runner {command}'
    return subprocess.run(line, shell=True, capture_output=True, env=os.environ | environment)


@pytest.mark.parametrize(("redirection", "lines"), [("> /dev/full", 1), (">&-", 0)])
def test_a_run_continues_when_stdout_is_full_or_closed(redirection, lines):
    done = in_shell(f"{QUICK} {redirection}")
    assert (done.returncode, len(done.stderr.splitlines())) == (0, lines), done.stderr
    assert Path("work", LATEST).exists() and "Results are in" in Path("work/log.txt").read_text()


def test_a_command_that_cannot_print_its_output_fails_with_one_line():
    done = in_shell("--version > /dev/full")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and b"cannot write to stdout (No space left" in line


def test_help_escapes_characters_that_the_pipe_cannot_encode(cli, register, monkeypatch):
    class Signs(TinyFlow):
        """Takes 1 − x to → ∞."""

    register("model", Signs)
    with Path("help.txt").open("w", encoding="cp1252") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["--model", "Signs", "--help"]) == 0
    assert "Takes 1 \\u2212 x" in Path("help.txt").read_text("cp1252")
