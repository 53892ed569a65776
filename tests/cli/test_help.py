"""`--help` and `--version`."""

import subprocess
import sys
from importlib.metadata import entry_points

from runner.components.registry import components
from runner.components.signature import summary_of
from support import write_plugin


def test_help_shows_the_flags_of_the_chosen_class(cli):
    default, chosen = cli("--task flow --help").out, cli("--model TinyFlow --optimizer SGD -h").out
    assert "--model_batchNorm" in default and "--model_batchNorm" not in chosen
    assert "--model_levels INT" in chosen and "The number of pyramid" in chosen
    assert "--optimizer_momentum FLOAT" in chosen and "--optimizer_params" not in chosen
    assert "(required)" in cli("--inference_dataset ImagesFromFolder --help").out


def test_plain_help_lists_commands_and_core_flags_without_importing_torch(cli):
    write_plugin("import torch")
    script = "import sys, runner.cli; runner.cli.main(['-h']); sys.exit('torch' in sys.modules)"
    bare = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    sections = [" ".join(section.split()) for section in bare.stdout.split("\n\n")]
    full_help = " ".join(cli("--task flow --help").out.split())
    full_help = full_help.replace(" (default: EPE zero_flow_EPE)", "")  # only the task knows this
    assert "flow Write the optical flow" in sections[3] and "--fp16_scale" in sections[-3]
    declared = {entry.name: entry.load() for entry in entry_points(group="runner.commands")}
    commands = (c for c in components("command") if c.factory.__module__.startswith("runner_"))
    assert declared == {command.name: command.factory for command in commands}
    assert all(f"{name} {summary_of(each)}" in sections[3] for name, each in declared.items())
    assert [section for section in sections[4:-2] if section not in full_help] == []


def test_version_is_printed(cli):
    assert cli("--version").out.startswith("runner 0.")
