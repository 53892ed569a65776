"""provenance/: the versions, hardware and code behind a run."""

import json
import platform
import subprocess
from pathlib import Path

import torch

from support import QUICK, contents, write_plugin

PLUGIN = "import helper\nclass Idle:\n    def saving(self): ..."


def test_versions_and_hardware_are_recorded(cli):
    cli(QUICK)
    recorded = json.loads(Path("work/provenance/environment.json").read_text())
    assert (recorded["python"], recorded["torch"]) == (platform.python_version(), torch.__version__)
    assert recorded["plugins"]["flow"] == f"flownet-runner {recorded['runner']}"
    assert recorded["cores"] >= 1 and recorded["processes"] == 1


def test_the_diff_restores_the_working_tree(cli):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    Path("notes.txt").write_text("old\n")
    for command in ("init -q", "add notes.txt", "commit -q --no-gpg-sign -m Start"):
        subprocess.run([*git, *command.split()], check=True)
    Path("notes.txt").write_bytes(b"caf\xe9\n")
    cli(QUICK)
    for command in ("checkout -q notes.txt", "apply work/provenance/git.diff"):
        subprocess.run([*git, *command.split()], check=True)
    assert Path("notes.txt").read_bytes() == b"caf\xe9\n"


def test_plugins_are_copied_with_what_they_import_and_again_once_they_change(cli):
    for name, text in (("mine", PLUGIN), ("helper", "A = 1"), ("unused", "B = 2")):
        write_plugin(text, f"code/{name}.py")
    cli(QUICK, "--plugin code/mine.py")
    first = contents("work/provenance")
    assert first.keys() - {"git.diff"} == {
        "environment.json",
        "plugins/mine.py",
        "plugins/helper.py",
    }
    assert first["plugins/mine.py"] == PLUGIN.encode()

    cli("--resume --plugin code/mine.py --total_epochs 2")
    assert contents("work/provenance") == first
    write_plugin("A = 2", "code/helper.py")
    cli("--resume --plugin code/mine.py --total_epochs 3")
    assert first.items() < contents("work/provenance").items()
    assert Path("work/provenance/resumed-at-6/plugins/helper.py").read_text() == "A = 2"
