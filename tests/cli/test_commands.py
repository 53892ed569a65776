import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.cli.completion_words import complete
from support import QUICK, result, write_plugin

PLUGIN = '''
from pathlib import Path
from typing import Literal

import runner
from support import Constant

class Mine(Constant):
    """Stands still.

    At length.
    """
    def __init__(self, pace: Literal["slow", "fast"] = "slow"):
        super().__init__()

@runner.register(kind="command")
def count(first: int, *files: Path, top: int = 3, quiet: bool = False):
    """Count things.

    Args:
        files: Where to look.
        top: How many.
    """
    print(repr((first, files, top, quiet)))
    return top

@runner.register(kind="command")
def train(name: str, **flags):
    runner.run(**{"save": name, **flags})
'''


@pytest.fixture(autouse=True)
def plugin(isolated):
    write_plugin(PLUGIN)


def test_list_shows_task_source_and_first_line(cli):
    rows = [" ".join(line.split()) for line in cli("list").out.splitlines()]
    assert "Mine any plugins/mine.py Stands still." in rows
    assert "MpiSintel flow runner_flow One pass of MPI-Sintel." in rows
    assert "count any plugins/mine.py Count things." in rows
    assert "MpiSintel" not in cli("list losses").out
    assert "Mine" not in cli("list model --no_local_plugins").out
    assert "choose from task, model" in cli.refusal("list nets")


def test_a_command_s_signature_is_its_command_line(cli):
    screen = cli.attempt("count 1e3 a b --top 7 --quiet")
    assert (screen.status, screen.out) == (7, f"{(1000, (Path('a'), Path('b')), 7, True)}\n")
    shown = " ".join(cli("count --help").out.split())
    assert shown.startswith("usage: runner count FIRST [FILES ...] [--flag")
    assert "FILES Where to look. --top INT How many. (default: 3)" in shown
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
def test_refusals(cli, line, cause):
    assert cause in cli.refusal(line)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("co", ["compare", "completion", "convert", "count"]),
        ("--model Mi", ["Mine"]),
        ("--model Mine --model_", ["--model_pace"]),
        ("--model_pace slow --zzz --model Mine --model_", ["--model_pace"]),
        ("--model Mine --model_pace ", ["fast", "slow"]),
        ("--optimizer SGD --optimizer_m", ["--optimizer_maximize", "--optimizer_momentum"]),
        ("--config flow/q", ["flow/quickstart"]),
        (
            "--config flow/quickstart --model_",
            ["--model_design", "--model_levels", "--model_passes"],
        ),
        ("--task generic --tar", ["--target_key"]),
        ("--metrics EPE z", ["zero_flow_EPE"]),
        ("--weights ", []),
        ("--name 'un", []),
        ("check --dataset Syn", ["SyntheticFlow"]),
        ("check --dataset SyntheticFlow --dataset_le", ["--dataset_length"]),
        ("list lo", ["loss"]),
        ("count 1 --", ["--quiet", "--top"]),
    ],
)
def test_completion(line, words):
    assert complete(f"runner {line}") == words


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from(
            [
                "check",
                "list",
                "count",
                "--model",
                "Mine",
                "-b",
                "-x",
                "--",
                "=",
                "'",
                "\\",
                "--task",
            ]
        )
    )
)
def test_any_half_typed_line_is_completed_or_left_alone(words):
    for word in complete(" ".join(["runner", *words[:5], ""])):
        assert re.fullmatch(r"[\w./-]+", word)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_the_bash_script(cli):
    write_plugin("print('--model_noise')", "plugins/noisy.py")
    script = cli("completion bash").out
    script += 'COMP_POINT=${#COMP_LINE}; _runner runner; echo "${COMPREPLY[@]}"'
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "COMP_LINE": "runner --model Mine --model_",
    }
    assert subprocess.check_output(["bash", "-c", script], env=environment) == b"--model_pace\n"
