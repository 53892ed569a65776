"""What a run prints to a terminal, a pipe and its log."""

import os
import re
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from setproctitle import getproctitle

from support import BEST, LATEST, QUICK, start, write_plugin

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
    output = run_on_terminal(f"{QUICK} --training_dataset_length 40 --total_steps 3")
    assert re.search(rf"{re.escape(MAGENTA)}.*--batch_size 2", output) and "seed" not in output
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
    for fact in ("input (3, 2, 16, 24)", "64,084 parameters", "Effective batch size 2"):
        assert fact in screen.out
    lines = screen.out.splitlines()
    assert lines[-3:] == [
        "Results are in runs/a",
        f"The best checkpoint is runs/a/{BEST}",
        "Next, to see where it fails: runner --evaluate --resume runs/a",
    ]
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


def test_a_short_run_fits_one_screen(cli):
    lines = cli("--config flow/quickstart --total_steps 2 --validation_n_batches 1 -nw 0").out
    assert len(lines.splitlines()) <= 30 and "Epoch 1/1: " in lines
    assert re.search(r"\d+ flags at their defaults; --verbose shows them", lines)


def test_verbose_shows_every_argument_and_is_not_stored(cli):
    out = cli(QUICK, "--verbose").out
    assert "  * batch_size: 2\n" in out and "    seed: 1\n" in out and "done in" in out
    assert "verbose" not in Path("work/config.yaml").read_text()
    assert "exclude each other" in cli.refusal(QUICK, "--verbose --quiet")


def test_quiet_shows_only_warnings_and_the_result(cli):
    screen = cli(QUICK, "--quiet --save_flow")
    assert [line.split()[0] for line in screen.out.splitlines()] == ["Best", "Results", "The"]
    assert "--save_flow has no effect" in screen.err
    assert "Building the model" in Path("work/log.txt").read_text()
    assert cli("--evaluate --resume work --quiet").out.startswith("Scores\n")


def test_a_task_s_own_flags_of_those_names_win(cli):
    write_plugin("""
        from runner_flow.task import FlowTask

        class Loud(FlowTask):
            def __init__(self, quiet: bool = False, verbose: int = 0, **kwargs):
                super().__init__(**kwargs)
    """)
    out = cli(QUICK, "--task Loud --quiet --verbose 2").out
    assert "Building the model" in out and "seed: 1" not in out
    assert yaml.safe_load(Path("work/config.yaml").read_text())["verbose"] == 2


def test_the_next_command_works_as_printed(cli):
    write_plugin("from support import Constant as Base\nclass Mine(Base): ...", "my code.d/mine.py")
    flags = QUICK.replace("--model TinyFlow --model_levels 2", "--model Mine")
    last = cli(flags, "--plugin", Path("my code.d/mine.py")).out.splitlines()[-1]
    assert "Scores" in cli(*map(Path, shlex.split(last.partition(": runner ")[2]))).out
