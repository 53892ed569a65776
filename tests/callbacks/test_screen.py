"""What a run prints to a terminal, a pipe and its log."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from setproctitle import getproctitle

from support import LATEST, QUICK, start

MAGENTA = "\x1b[35m"


def run_on_terminal(flags, **environment):
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (40, 140))
    environment = (
        os.environ | {"TERM": "xterm", "NO_COLOR": "", "TQDM_MININTERVAL": "0"} | environment
    )
    process = start(flags, stdout=terminal, stderr=terminal, env=environment)
    os.close(terminal)
    output = b""
    with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as stream:
        while chunk := stream.read(4096):
            output += chunk
    assert process.wait() == 0, output
    return output.decode()


def test_a_terminal_gets_colour_and_bars():
    output = run_on_terminal(QUICK)
    assert f"{MAGENTA}  * batch_size: 2" in output and "\n    seed: 1\r" in output
    assert re.search(
        r"Epoch 1/1 \d/3 \|.*batch.*L1 [\d.]+, EPE [\d.]+, lr 0.001, load \d+ ms", output
    )
    assert not re.search(r"\x1b|\|", Path("work/log.txt").read_text())


def test_no_color_is_respected():
    assert not re.search(r"\x1b\[\d+m", run_on_terminal(QUICK, NO_COLOR="1"))


def test_a_pipe_gets_plain_lines_which_the_log_repeats(cli):
    here = Path.cwd()
    screen = cli(QUICK, "--save runs/a")
    assert "\x1b" not in screen.out and screen.err == ""
    for fact in ("input (3, 2, 16, 24)", "64,084 parameters", "Effective batch size 2", "done in"):
        assert fact in screen.out
    lines = screen.out.splitlines()
    assert lines[-1] == "Results are in runs/a"
    log = Path("runs/a/log.txt").read_text().splitlines()
    assert [re.fullmatch(r"[\d-]{10} [\d:]{8} (.*)", line)[1] for line in log] == lines
    assert getproctitle() == "runs/a" and Path.cwd() == here


def test_a_closed_pipe_does_not_end_the_run():
    process = start(QUICK, stdout=subprocess.PIPE)
    process.stdout.close()
    assert process.stderr.read() == "" and process.wait() == 0
    assert Path("work", LATEST).exists()


def test_control_characters_are_escaped(cli):
    assert "a\\n\\x1b[2Jb" in cli.refusal("--resume", Path("a\n\x1b[2Jb"))
