"""Whether the command's cost grows with the pairs that are listed, or with the steps done.

python benchmarks/speed/scaling.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from runner_flow.formats import write_flow, write_image

LISTED = (2_000, 20_000, 200_000)
STEPS = (100, 1_000, 5_000, 10_000)
#: A file system allows only so many links to one file.
LINKS = 50_000
PARTS = ("img1.png", "img2.png", "flow.flo")
RUN = (
    "--model TinyFlow --model_levels 2 --batch_size 1 --crop_size 32 32 --number_workers 0 "
    "--skip_validation --plugin gauge.py --callback Gauge --training_dataset"
)
GAUGE = f"""
import re, time
from pathlib import Path

class Gauge:
    def batch_finished(self, step, batches, predictions):
        if step in {(1, *STEPS)}:
            held = re.findall(r"VmRSS:\\s*(\\d+)", Path("/proc/self/status").read_text())[0]
            with open("readings", "a") as file:
                print(step, time.time(), int(held) * 1024 / 1e6, file=file)
"""


def add_pairs(folder: Path, numbers: range) -> None:
    """To the folder, and to the CSV."""
    sources: list[Path] = []
    rng = np.random.default_rng(0)
    with (folder / "pairs.csv").open("a") as listing:
        for number in numbers:
            paths = [folder / "data" / f"{number + 1:06d}_{part}" for part in PARTS]
            if (number - numbers.start) % LINKS:
                for source, path in zip(sources, paths, strict=True):
                    os.link(source, path)
            else:
                for path in paths[:2]:
                    write_image(path, rng.integers(0, 256, (32, 32, 3), np.uint8))
                write_flow(paths[2], np.ones((2, 32, 32), np.float32))
                sources = paths
            print(*(path.relative_to(folder) for path in paths), sep=",", file=listing)


def readings(folder: Path, dataset: str, steps: int) -> list[tuple[int, float, float]]:
    """Steps, with the seconds since the start and the megabytes held."""
    (folder / "readings").write_text("")
    words = [*RUN.split(), *dataset.split(), "--total_steps", str(steps)]
    started = time.time()
    subprocess.run(
        [sys.executable, "-m", "runner", *words], cwd=folder, check=True, stdout=subprocess.DEVNULL
    )
    rows = map(str.split, (folder / "readings").read_text().splitlines())
    return [(int(step), float(at) - started, float(held)) for step, at, held in rows]


def main() -> None:
    datasets = {
        "a CSV": "FlowPairs --training_dataset_root pairs.csv",
        "patterns": "FlowPairs --training_dataset_root data "
        + " ".join(
            f"--training_dataset_{name} *_{part}"
            for name, part in zip(("frames1", "frames2", "flows"), PARTS, strict=True)
        ),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "data").mkdir()
        (folder / "gauge.py").write_text(GAUGE)
        (folder / "pairs.csv").write_text("frame1,frame2,flow\n")
        for before, count in zip((0, *LISTED), LISTED, strict=False):
            add_pairs(folder, range(before, count))
            for title, dataset in datasets.items():
                ((_, seconds, held),) = readings(folder, dataset, 1)
                print(f"{count:,} pairs by {title}: first step at {seconds:.1f} s, {held:.0f} MB")
        for step, seconds, held in readings(folder, "SyntheticFlow", STEPS[-1])[1:]:
            print(f"step {step:,} at {seconds:.0f} s: {held:.0f} MB")


if __name__ == "__main__":
    main()
