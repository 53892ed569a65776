"""The manual's files are written out, and its commands run."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

from runner_flow.formats import read_flow
from support import logged, result

DOCS = Path(__file__).resolve().parents[1] / "docs" / "tutorials"


def follow(page):
    """Write the page's files, and return its commands."""
    text = (DOCS / page).read_text(encoding="utf-8")
    files = re.findall(r'```\w+ title="(.*?)"\n(.*?)```', text, re.DOTALL)
    scripts = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    assert len(files) + len(scripts) == text.count("```") / 2
    for name, contents in files:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(contents, encoding="utf-8")
    return [shlex.split(line) for line in "".join(scripts).replace("\\\n", "").splitlines()]


def test_your_own_model(cli):
    said = ""
    for program, *words in follow("your-own-model.md"):
        if program == "python":
            runpy.run_path(words[0], run_name="__main__")
        else:
            said += cli(*words, "--train_n_batches 30 --validation_n_batches 2").out
    assert "--model_width INT The number of features per patch." in " ".join(said.split())
    assert [row["epoch"] for row in logged(phase="validation")] == [2, 3]
    assert result()["metrics"]["EPE"] < result()["metrics"]["zero_flow_EPE"]
    assert read_flow("work/inference/run.epoch-0-flow-field/000007.flo").shape == (2, 101, 203)
    assert "CharbonnierLoss" in result("work/tuned")["metrics"]
    assert result("work/script")["step"] == 5


def test_packaging_a_plugin(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()), prepend=os.pathsep)
    for program, *words in follow("packaging.md"):
        if program == "pip":  # beside the environment, and with nothing to fetch
            words += ["--target", "site", "--no-deps", "--no-index", "--no-build-isolation"]
        command = [sys.executable, "-m", program, *words]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert result("work/quick")["metrics"]["accuracy"] == 100
    assert "total" in logged("work/quick", "training")[0]
    assert done.stdout == "(()()) is balanced\n())(() is not\n"


def test_strategies(cli):
    for _, *words in follow("strategies.md"):
        cli(*words, "--train_n_batches 2 --validation_n_batches 1 -b 4 -nw 0")
    row = logged("work/small", "training")[0]
    assert row["hint_lr"] == 0.1 and row["total"] > row["hint"] > 0
