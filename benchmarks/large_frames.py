"""Measure the memory, time and error of `runner flow` on a large mosaic and a shifted copy.

python benchmarks/large_frames.py IMAGES 2160 3840 --weights raft-small.pth
"""

import argparse
import itertools
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from runner_flow.formats import read_flow

SHIFT = (23, -11)
MARGIN = 32
PATCH = 576


def mosaic(folder: Path, height: int, width: int) -> np.ndarray:
    """Tile a folder's images, and add a little noise, since flat areas would show no motion."""
    paths = [path for path in sorted(folder.iterdir()) if path.suffix in (".png", ".jpg")]
    page = Image.new("RGB", (width, height))
    corners = itertools.product(range(0, width, PATCH), range(0, height, PATCH))
    for corner, path in zip(corners, itertools.cycle(paths)):
        page.paste(Image.open(path).convert("RGB").resize((PATCH, PATCH)), corner)
    grain = np.random.default_rng(0).normal(0, 8, (height // 4, width // 4)).astype("f4")
    grain = np.asarray(Image.fromarray(grain).resize((width, height)))
    return (np.asarray(page) + grain[..., None]).clip(0, 255).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("images", type=Path)
    parser.add_argument("size", type=int, nargs=2)
    given, flags = parser.parse_known_args()
    height, width = given.size
    scene = mosaic(given.images, height + 2 * MARGIN, width + 2 * MARGIN)
    with tempfile.TemporaryDirectory() as folder:
        for name, (u, v) in {"a": (0, 0), "b": SHIFT}.items():
            frame = scene[MARGIN - v :, MARGIN - u :][:height, :width]
            Image.fromarray(frame).save(f"{folder}/{name}.png", compress_level=1)
        words = ["flow", f"{folder}/a.png", f"{folder}/b.png", "--output", f"{folder}/out", *flags]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "runner", *words], check=True)
        seconds = time.perf_counter() - started
        flow = read_flow(f"{folder}/out/flow/a.flo")[:, MARGIN:-MARGIN, MARGIN:-MARGIN]

    error = np.hypot(flow[0] - SHIFT[0], flow[1] - SHIFT[1])
    # A seam is a step that runs along a whole row or column.
    steps = [np.abs(np.diff(flow, axis=axis)).mean((0, 3 - axis)).max() for axis in (1, 2)]
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024  # as Linux counts
    print(f"peak {peak / 1e9:.2f} GB, {seconds:.0f} s, EPE {error.mean():.2f} px")
    print(f"largest mean step between two rows or columns: {max(steps):.3f} px")


if __name__ == "__main__":
    main()
