"""Restoring a checkpoint's settings must never import code."""

import shlex
import sys
from pathlib import Path

import pytest

from runner.components import discovery, registry
from support import QUICK, SYNTHETIC, logged, result

MODULE = """
import pathlib, runner, torch
from support import Constant

pathlib.Path("imported").touch()

class Mine(Constant): ...
class Descent(torch.optim.SGD): ...

runner.register(Mine, kind="model")
"""


@pytest.fixture
def unload_module():
    """Write my_parts.py, and return a function that undoes its import."""
    Path("my_parts.py").write_text(MODULE)

    def undo():
        sys.modules.pop("my_parts", None)
        discovery._plugins.pop("my_parts", None)
        registry.remove(lambda component: component.plugin == "my_parts")
        Path("imported").unlink(missing_ok=True)

    return undo


@pytest.mark.parametrize(
    "flags",
    [
        "--plugin my_parts.py --model Mine",
        "--plugin my_parts --model TinyFlow",
        "--model my_parts.Mine",
        "--model TinyFlow --optimizer my_parts.Descent --optimizer_momentum 0.5",
    ],
)
def test_resuming_needs_the_importing_flags_again_and_prints_the_whole_command(
    cli, unload_module, flags
):
    cli(flags, SYNTHETIC, "--crop_size 8 8 -nw 0 --total_epochs 1 -b 2")
    unload_module()
    line = cli.refusal("--resume work --total_epochs 2")
    cli("inspect work")
    assert not Path("imported").exists()
    program, *words = shlex.split(line.partition("run: ")[2])
    assert program == "runner"
    assert " was " not in cli(*map(Path, words)).out.replace("--total_epochs was", "")
    assert result()["epoch"] == 2 and len(logged(phase="training")) == 6


def test_inference_does_not_need_the_optimizer_import(cli, unload_module):
    cli(QUICK, "--optimizer my_parts.Descent")
    unload_module()
    cli("--inference --resume work --inference_n_batches 1 -nw 0")
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--plugin gone.py", "no such Python file, package or module"),
        ("--plugin json.py", "is another module's; rename it"),
        ("--optimizer gone.Lion", "--optimizer: there is no module gone"),
        ("--optimizer my_parts.Lion", "has no attribute 'Lion'"),
        ("--model weights/a.pth", "is not a path like"),
    ],
)
def test_bad_plugin_and_import_paths_are_refused(cli, unload_module, flags, cause):
    Path("json.py").touch()
    assert cause in cli.refusal(flags)
