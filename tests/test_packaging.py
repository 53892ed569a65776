import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from support import SYNTHETIC, result

ROOT = Path(__file__).resolve().parents[1]


def test_the_wheel_holds_every_module_and_no_package_called_plugins():
    ignored = shutil.ignore_patterns(".*", "work", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, "source", ignore=ignored)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "source"]
    subprocess.run(build, check=True, capture_output=True)  # the wheel is built from the sdist
    (wheel,) = Path("dist").glob("flownet_runner-*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    sources = [*ROOT.glob("runner/**/*.py"), *ROOT.glob("plugins/runner_*/**/*.py")]
    sources += ROOT.glob("plugins/runner_*/recipes/*")
    expected = {path.relative_to(ROOT).as_posix().removeprefix("plugins/") for path in sources}
    assert packed == {*expected, "runner/py.typed", "runner_flow/py.typed"}


def test_the_manual_s_plugin_trains():
    page = (ROOT / "docs/components.md").read_text(encoding="utf-8")
    Path("my_module.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    # What installing it would leave; `python -m` looks in the working directory.
    Path("mine-1.dist-info").mkdir()
    Path("mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    Path("mine-1.dist-info/entry_points.txt").write_text("[runner.plugins]\nmine = my_module\n")
    flags = f"--model OneLayer --model_kernel 5 {SYNTHETIC} --crop_size 9 9 --total_epochs 1"
    command = [sys.executable, "-m", "runner", *flags.split()]
    assert "302 parameters" in subprocess.check_output(command, text=True)
    assert result()["samples"] == 3
