import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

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
    sources += [*ROOT.glob("plugins/runner_*/*.txt"), *ROOT.glob("plugins/runner_*/py.typed")]
    sources += [*ROOT.glob("plugins/runner_*/**/*.cfg"), *ROOT.glob("plugins/runner_*/weights/*")]
    expected = {path.relative_to(ROOT).as_posix().removeprefix("plugins/") for path in sources}
    assert packed == {*expected, "runner/py.typed", "runner/__init__.pyi"}
