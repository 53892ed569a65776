"""Measure how close each sampler gets to a known optimum, in real sweeps of a toy plugin.

python benchmarks/evolution.py --seeds 5 --trials 50
"""

import argparse
import contextlib
import csv
import io
import math
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from runner.cli import main as runner
from runner.sweeps.samplers import Evolution

PLUGIN = Path(__file__).resolve().parents[1] / "tests" / "bowl.py"
SWEEP = (
    "sweep --task generic --model Bowl --loss MSELoss --metrics MAE --training_dataset Zeros "
    "--validation_dataset Zeros -b 1 -nw 0 --total_epochs 1 "
    "--vary model_x=0.1..10 --vary model_y=0.01..5"
)
SEARCHES = {
    "evolve": "--sampler evolve",
    "evolve from the mean": "--sampler evolve --evolve_parent mean",
    "mutation without selection": "--sampler evolve",
    "tpe": "--sampler tpe",
    "random": "--sampler random",
}


def latest(self: Evolution, axes: Any, scored: Any, rng: Any) -> Any:
    """Replace selection: the parent is the last trial, whatever its score."""
    return scored[-1][1]


def nearest_distance(search: str, seed: int, trials: int) -> float:
    folder = Path(f"{search.replace(' ', '-')}-{seed}")
    flags = f"{SWEEP} {SEARCHES[search]} --sampler_seed {seed} --trials {trials} --save {folder}"
    select = latest if "without" in search else Evolution.select
    with patch.object(Evolution, "select", select), contextlib.redirect_stdout(io.StringIO()):
        assert runner(flags.split()) == 0
    with (folder / "trials.csv").open(newline="") as file:
        return math.sqrt(float(next(csv.DictReader(file))["MAE"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--trials", type=int, default=50)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("plugins").mkdir()
        shutil.copy(PLUGIN, "plugins")
        for search in SEARCHES:
            found = [nearest_distance(search, s, options.trials) for s in range(options.seeds)]
            each = " ".join(f"{distance:.3f}" for distance in found)
            print(f"{search:<28} mean {statistics.fmean(found):.3f}; by seed {each}", flush=True)


if __name__ == "__main__":
    main()
