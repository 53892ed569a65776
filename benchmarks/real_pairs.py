"""Compare the EPE of TinyFlow, OpenCV's DIS and RAFTSmall on each pair of real benchmarks.

python benchmarks/real_pairs.py FOLDER [--weights work/tinyflow] [--raft raft-small.pth]

FOLDER holds MPI-Sintel, Middlebury, KITTI2015, KITTI2012 and FlyingChairs, or subsets of them.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from runner_flow import FlowEstimator, datasets

Method = Callable[[np.ndarray, np.ndarray], np.ndarray]


def real_pairs(folder: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each pair's dataset name, 3×2×H×W frames, and flow that is NaN where unknown."""
    in_grey = partial(datasets.Kitti2012, grey=True, truth="flow_noc")
    seen = set()
    for name, make, root in (
        ("Sintel clean", datasets.MpiSintelClean, "MPI-Sintel"),
        ("Sintel final", datasets.MpiSintelFinal, "MPI-Sintel"),
        ("Middlebury", datasets.Middlebury, "Middlebury"),
        ("KITTI 2015", datasets.Kitti2015, "KITTI2015"),
        ("KITTI 2012", datasets.Kitti2012, "KITTI2012"),
        ("KITTI 2012", in_grey, "KITTI2012"),
        ("FlyingChairs", partial(datasets.FlyingChairs, split="all"), "FlyingChairs"),
    ):
        pairs = make(folder / root, slot="validation_dataset")
        for index in range(len(pairs)):
            first = pairs.frame_paths(index)[0]
            key = (name, first.name) if root == "KITTI2012" else first
            if key not in seen:  # KITTI 2012 may have a pair both in colour and in grey
                seen.add(key)
                frames, flow = pairs[index]
                yield name, frames.numpy(), flow.numpy()


def dis(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Estimate flow with OpenCV's Dense Inverse Search."""
    pixels = (frame.transpose(1, 2, 0).astype(np.uint8, order="C") for frame in (first, second))
    grey = [cv2.cvtColor(each, cv2.COLOR_RGB2GRAY) for each in pixels]
    method = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    return method.calc(*grey, None).transpose(2, 0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", type=Path, help="TinyFlow's weights; by default its own")
    parser.add_argument("--raft", type=Path, help="RAFTSmall's weights; without them it is skipped")
    options = parser.parse_args()
    ours = {"weights": options.weights} if options.weights else {"model": "TinyFlow"}
    methods: dict[str, Method] = {
        "TinyFlow": FlowEstimator(**ours).estimate,
        "DIS": dis,
        **({"RAFTSmall": FlowEstimator(weights=options.raft).estimate} if options.raft else {}),
        "zero flow": lambda first, _: np.zeros_like(first[:2]),
    }

    def show(label: str, errors: np.ndarray) -> None:
        print(f"{label:<18}" + "".join(f"{error:>11.3f}" for error in errors), flush=True)

    print(" " * 18 + "".join(f"{name:>11}" for name in methods))
    by_set: dict[str, list[np.ndarray]] = {}
    for name, frames, truth in real_pairs(options.folder):
        flows = np.stack([method(frames[:, 0], frames[:, 1]) for method in methods.values()])
        errors = np.nanmean(np.linalg.norm(flows - truth, axis=1), axis=(1, 2), dtype=np.float64)
        by_set.setdefault(name, []).append(errors)
        show(f"{name} {len(by_set[name])}", errors)
    print("\nMeans, and the pairs on which TinyFlow beats DIS")
    for name, rows in (by_set | {"all": [row for own in by_set.values() for row in own]}).items():
        show(name, np.mean(rows, 0))
        print(f"{'':<18}{sum(row[0] < row[1] for row in rows):>5} of {len(rows)}")


if __name__ == "__main__":
    main()
