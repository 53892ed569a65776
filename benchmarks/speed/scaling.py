"""Measure how a run's start-up time and memory grow with the dataset size and with the steps.

python benchmarks/speed/scaling.py
"""

import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np

from runner_flow.formats import write_flow, write_image

DATASET_SIZES = (2_000, 20_000, 200_000)
STEPS = (100, 1_000, 5_000, 10_000)
#: A file system limits the number of hard links to one file.
MAX_LINKS = 50_000
SUFFIXES = ("img1.png", "img2.png", "flow.flo")
FLAGS = (
    "--model TinyFlow --model_levels 2 --batch_size 1 --crop_size 32 32 --number_workers 0 "
    "--skip_validation --plugin gauge.py --callback Gauge --training_dataset"
)
GAUGE_PLUGIN = f"""
import re, time
from pathlib import Path

class Gauge:
    def batch_finished(self, step, batches, predictions):
        if step in {(1, *STEPS)}:
            rss = re.findall(r"VmRSS:\\s*(\\d+)", Path("/proc/self/status").read_text())[0]
            with open("readings", "a") as file:
                print(step, time.time(), int(rss) * 1024 / 1e6, file=file)
"""


def add_pairs(folder: Path, numbers: range) -> None:
    """Add pairs to the folder and to its CSV file. Most are hard links, to save time and space."""
    sources: list[Path] = []
    rng = np.random.default_rng(0)
    with (folder / "pairs.csv").open("a") as listing:
        for number in numbers:
            paths = [folder / "data" / f"{number + 1:06d}_{suffix}" for suffix in SUFFIXES]
            if (number - numbers.start) % MAX_LINKS:
                for source, path in zip(sources, paths, strict=True):
                    os.link(source, path)
            else:
                for path in paths[:2]:
                    write_image(path, rng.integers(0, 256, (32, 32, 3), np.uint8))
                write_flow(paths[2], np.ones((2, 32, 32), np.float32))
                sources = paths
            print(*(path.relative_to(folder) for path in paths), sep=",", file=listing)


def measure(folder: Path, dataset: str, steps: int) -> list[tuple[int, float, float]]:
    """Train, and return (step, seconds since the start, resident megabytes) at certain steps."""
    (folder / "readings").write_text("")
    argv = [*FLAGS.split(), *dataset.split(), "--total_steps", str(steps)]
    started = time.time()
    subprocess.run(
        [sys.executable, "-m", "runner", *argv], cwd=folder, check=True, stdout=subprocess.DEVNULL
    )
    rows = map(str.split, (folder / "readings").read_text().splitlines())
    return [(int(step), float(at) - started, float(megabytes)) for step, at, megabytes in rows]


def main() -> None:
    datasets = {
        "a CSV": "FlowPairs --training_dataset_root pairs.csv",
        "patterns": "FlowPairs --training_dataset_root data "
        + " ".join(
            f"--training_dataset_{name} *_{suffix}"
            for name, suffix in zip(("frames1", "frames2", "flows"), SUFFIXES, strict=True)
        ),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "data").mkdir()
        (folder / "gauge.py").write_text(GAUGE_PLUGIN)
        (folder / "pairs.csv").write_text("frame1,frame2,flow\n")
        for before, count in pairwise((0, *DATASET_SIZES)):
            add_pairs(folder, range(before, count))
            for title, dataset in datasets.items():
                ((_, seconds, megabytes),) = measure(folder, dataset, 1)
                print(
                    f"{count:,} pairs by {title}: first step at {seconds:.1f} s, {megabytes:.0f} MB"
                )
        for step, seconds, megabytes in measure(folder, "SyntheticFlow", STEPS[-1])[1:]:
            print(f"step {step:,} at {seconds:.0f} s: {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
