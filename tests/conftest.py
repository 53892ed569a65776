"""Fixtures for all tests: an isolated working directory, the `cli` runner and toy runs."""

import gc
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import runner
from footage import Ruler
from runner.callbacks.plots import Plots
from runner.cli import main
from runner.components import discovery, registry
from runner.console import console
from support import Constant, make_sintel

SHARED = Path(__file__).resolve().parents[2] / "shared"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        count = marker.kwargs.get("count", 1)
        if torch.cuda.device_count() < count:
            pytest.skip("needs a GPU" if count == 1 else f"needs {count} GPUs")


@pytest.fixture(scope="session", autouse=True)
def less_garbage_collection():
    """Collect garbage less often, here and in subprocesses. startup/sitecustomize.py says why."""
    gc.freeze()
    gc.set_threshold(100_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("startup")), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Give each test an empty working directory and its own plugin registry."""
    monkeypatch.chdir(tmp_path)
    discovery.discover()
    monkeypatch.setattr(registry, "_components", dict(registry._components))
    monkeypatch.setattr(discovery, "_plugins", dict(discovery._plugins))
    monkeypatch.setattr(sys, "path", list(sys.path))
    console.reset()
    yield
    for name, module in list(sys.modules.items()):
        if name == "plugins" or str(getattr(module, "__dict__", {}).get("__file__")).startswith(
            str(tmp_path)
        ):
            del sys.modules[name]


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real data and reference outputs in ../shared")
    return SHARED


@pytest.fixture
def register():
    return lambda kind, factory: runner.register(factory, kind=kind)


@dataclass
class Screen:
    status: int
    out: str
    err: str


class Command:
    """Runs the `runner` command in this process. String arguments are split at spaces."""

    def __init__(self, capsys):
        self._capsys = capsys

    def attempt(self, *parts):
        """Run a command, and return its output whatever the exit status."""
        words = [w for part in parts for w in (part.split() if type(part) is str else [str(part)])]
        self._capsys.readouterr()
        status = main(words)
        return Screen(status, *self._capsys.readouterr())

    def __call__(self, *parts):
        screen = self.attempt(*parts)
        assert screen.status == 0, screen.err
        return screen

    def refusal(self, *parts):
        """Run a command that must exit with status 2, and return its one error line."""
        screen = self.attempt(*parts)
        assert screen.status == 2, screen
        (line,) = [line for line in screen.err.splitlines() if "warning:" not in line]
        return line


@pytest.fixture
def cli(capsys, request, monkeypatch):
    if not request.node.get_closest_marker("draws"):  # plotting takes longer than most runs
        monkeypatch.setattr(Plots, "close", lambda self: None)
    return Command(capsys)


@pytest.fixture
def signal_at(register):
    """Return a function of a step, whose flags make a run send itself SIGTERM after that step."""

    class SignalAt:
        def __init__(self, step: int):
            self.step = step

        def logged(self, record):
            if (record.phase, record.step) == ("training", self.step):
                signal.raise_signal(signal.SIGTERM)

    register("callback", SignalAt)
    return lambda step: f"--callback SignalAt --callback_step {step}"


@pytest.fixture
def towards_3_4(register):
    """Return flags for a constant flow that SGD moves by 0.5·lr a step towards (3, 4)."""
    register("model", Constant)
    data = f"--training_dataset_root {make_sintel(scenes=[('a', 5)])} --crop_size 8 8 -b 2 -nw 0"
    return f"--model Constant --optimizer SGD {data}"


@pytest.fixture
def ruler(register):
    """Register --model Ruler, and return the list of each call's size and initial flow."""
    register("model", Ruler)
    Ruler.calls.clear()
    return Ruler.calls
