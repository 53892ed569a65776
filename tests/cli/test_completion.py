"""Shell completion."""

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
from sample_plugins import COMMANDS
from support import write_plugin


@pytest.fixture(autouse=True)
def plugin(isolated):
    write_plugin(COMMANDS)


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
def test_a_partial_line_gets_the_expected_completions(line, words):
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
def test_any_partial_line_gets_only_shell_safe_completions(words):
    for word in complete(" ".join(["runner", *words[:5], ""])):
        assert re.fullmatch(r"[\w./-]+", word)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_the_bash_script_completes_flags_and_hides_plugin_output(cli):
    write_plugin("print('--model_noise')", "plugins/noisy.py")
    script = cli("completion bash").out
    script += 'COMP_POINT=${#COMP_LINE}; _runner runner; echo "${COMPREPLY[@]}"'
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "COMP_LINE": "runner --model Mine --model_",
    }
    assert subprocess.check_output(["bash", "-c", script], env=environment) == b"--model_pace\n"
