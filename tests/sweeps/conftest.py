import shutil
from pathlib import Path

import pytest

from runner.callbacks.plots import Plots
from runner.sweeps.results import Results


@pytest.fixture
def bowl(request, monkeypatch):
    """Install tests/bowl.py as a local plugin, and return the flags of a run that uses it."""
    Path("plugins").mkdir()
    shutil.copy(Path(__file__).parents[1] / "bowl.py", "plugins")
    monkeypatch.setattr(Plots, "close", Plots.close)  # which the plugin replaces
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr(Results, "_plot", lambda *_: None)
    return (
        "--task generic --model Bowl --loss MSELoss --metrics MAE --training_dataset Zeros "
        "--validation_dataset Zeros -b 1 -nw 0 --total_epochs 1 --validation_frequency 1"
    )
