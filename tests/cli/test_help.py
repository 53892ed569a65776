"""`--help` and `--version`."""

import subprocess
import sys
from importlib.metadata import entry_points

from runner.components.registry import components
from runner.components.signature import summary_of
from support import write_plugin


def test_help_shows_the_chosen_class_s_flags(cli):
    usual, chosen = cli("--task flow --help").out, cli("--model TinyFlow --optimizer SGD -h").out
    assert "--model_batchNorm" in usual and "--model_batchNorm" not in chosen
    assert "--model_levels INT" in chosen and "The number of pyramid" in chosen
    assert "--optimizer_momentum FLOAT" in chosen and "--optimizer_params" not in chosen
    assert "(required)" in cli("--inference_dataset ImagesFromFolder --help").out


def test_a_bare_help_has_the_commands_and_the_core_s_flags_without_torch(cli):
    write_plugin("import torch")
    script = "import sys, runner.cli; runner.cli.main(['-h']); sys.exit('torch' in sys.modules)"
    bare = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    sections = [" ".join(section.split()) for section in bare.stdout.split("\n\n")]
    whole = " ".join(cli("--task flow --help").out.split())
    whole = whole.replace(" (default: EPE zero_flow_EPE)", "")  # which only the task knows
    assert "flow Write the optical flow" in sections[3] and "--fp16_scale" in sections[-3]
    declared = {entry.name: entry.load() for entry in entry_points(group="runner.commands")}
    commands = (c for c in components("command") if c.factory.__module__.startswith("runner_"))
    assert declared == {command.name: command.factory for command in commands}
    assert all(f"{name} {summary_of(each)}" in sections[3] for name, each in declared.items())
    assert [section for section in sections[4:-2] if section not in whole] == []


def test_version(cli):
    assert cli("--version").out.startswith("runner 0.")
