"""Recording what a run was made with: versions, hardware, the git diff and the user's plugins."""

import json
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.callbacks.base import Callback, RunInfo
from runner.components.discovery import installed_plugins, plugins
from runner.console import warn
from runner.runtime.devices import usable_cores
from runner.storage.files import atomic_write

_MAX_DIFF_BYTES = _MAX_PLUGIN_BYTES = 10 * 2**20


class Provenance(Callback):
    """Writes provenance/. A resumed run adds a subfolder if anything in it has changed."""

    def run_started(self, run: RunInfo) -> None:
        commit = git_commit()
        environment = json.dumps(_environment(run, commit), indent=2) + "\n"
        files = {"environment.json": environment.encode(), **dict(_plugin_files())}
        if commit and (diff := _git_diff()):
            files["git.diff"] = diff
        folder = run.folder / "provenance"
        if run.is_resumed:
            resumes = sorted(folder.glob("resumed-at-*"), key=lambda path: path.stat().st_mtime_ns)
            if _files_in([folder, *resumes][-1]) == files:
                return
            folder /= f"resumed-at-{run.step}"
        for name, contents in files.items():
            with atomic_write(folder / name) as file:
                file.write(contents)


def _files_in(folder: Path) -> dict[str, bytes]:
    paths = [*folder.glob("*.*"), *folder.glob("plugins/**/*.py")]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _environment(run: RunInfo, commit: str) -> dict[str, Any]:
    gpus = [device for device in run.devices if device.type == "cuda"]
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "numpy": np.__version__,
        "runner": version("flownet-runner"),
        "plugins": {
            e.name: f"{e.dist.name} {e.dist.version}" for e in installed_plugins() if e.dist
        },
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": _cpu_name(),
        "cores": usable_cores(),
        "gpus": [torch.cuda.get_device_name(device) for device in gpus],
        "processes": run.world_size,
        "git_commit": commit or None,
    }


def _cpu_name() -> str:
    with suppress(OSError):  # On Linux, `platform` knows only the architecture.
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return match[1]
    return platform.processor()


def _plugin_files() -> Iterator[tuple[str, bytes]]:
    """Yield the user's plugins, and the modules beside them that have been imported."""
    paths = [each.path for each in plugins() if each.path and not each.is_installed]
    roots = {path.parent for path in paths}
    if not roots:
        return
    libraries = [Path(__file__).parents[1], Path(sys.prefix, "lib"), Path(sys.base_prefix, "lib")]
    libraries += [each.path for each in plugins() if each.path and each.is_installed]
    # Not getattr, which would make a lazy module load.
    names = {getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()]}
    prefixes, size = tuple(map(str, roots)), 0
    for name in sorted(n for n in names if isinstance(n, str) and n.startswith(prefixes)):
        file = Path(name)
        is_library = "site-packages" in file.parts or any(map(file.is_relative_to, libraries))
        root = min(filter(file.is_relative_to, roots), default=None)
        if root and file.suffix == ".py" and file.is_file() and not is_library:
            size += file.stat().st_size
            if size > _MAX_PLUGIN_BYTES:
                return warn("the plugins' code is over 10 MiB, so provenance/ has only part of it")
            yield f"plugins/{file.relative_to(root).as_posix()}", file.read_bytes()


def git_commit() -> str:
    """Return the working directory's git commit, or "" without a repository or git."""
    return _git("rev-parse", "--verify", "--quiet", "HEAD").decode().strip()


def _git_diff() -> bytes:
    diff = _git("diff", "--no-color", "--no-ext-diff", "--no-textconv", "HEAD", "--")
    if len(diff) > _MAX_DIFF_BYTES:
        warn("the git diff is over 10 MiB, so provenance/git.diff lists only the changed files")
        return _git("diff", "--no-color", "--stat", "HEAD", "--")
    return diff


def _git(*arguments: str) -> bytes:
    # Many runs may start at once, and none must lock the user's index.
    command = ["git", "--no-optional-locks", *arguments]
    try:
        return subprocess.run(command, capture_output=True, timeout=10).stdout
    except subprocess.TimeoutExpired:
        warn(f"`git {arguments[0]}` took over 10 seconds, so the run does not record it")
    except OSError:
        pass  # There is no git.
    return b""
