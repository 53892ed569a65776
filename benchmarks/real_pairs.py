"""Score TinyFlow, OpenCV's DIS and RAFTSmall on real pairs with known flow.

python benchmarks/real_pairs.py FOLDER [--footage FOLDER] [--weights RUN] [--raft raft-small.pth]

The first FOLDER holds MPI-Sintel, Middlebury, KITTI2015, KITTI2012 and FlyingChairs, or subsets of
them. The footage is in KITTI 2015's layout.
"""

import argparse
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from runner_flow import FlowEstimator, datasets

Method = Callable[[np.ndarray, np.ndarray], np.ndarray]
Pair = tuple[str, np.ndarray, np.ndarray]


def real_pairs(folder: Path) -> Iterator[Pair]:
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


def footage_pairs(folder: Path) -> Iterator[Pair]:
    """Yield the labelled pairs of real footage, as `real_pairs` does."""
    pairs = datasets.Kitti2015(folder, slot="validation_dataset")
    for index in range(len(pairs)):
        frames, flow = pairs[index]
        yield "footage", frames.numpy(), flow.numpy()


def dis(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Estimate flow with OpenCV's Dense Inverse Search."""
    pixels = (frame.transpose(1, 2, 0).astype(np.uint8, order="C") for frame in (first, second))
    grey = [cv2.cvtColor(each, cv2.COLOR_RGB2GRAY) for each in pixels]
    method = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    return method.calc(*grey, None).transpose(2, 0, 1)


def pair_scores(flow: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """Return a pair's EPE, and the share of its known pixels that are off by more than 1 px."""
    errors = np.linalg.norm(flow - truth, axis=0)
    errors = errors[np.isfinite(errors)]
    return float(errors.mean(dtype=np.float64)), float((errors > 1).mean())


def compare(methods: dict[str, Method], pairs: Iterable[Pair]) -> None:
    """Print each method's EPE on each pair and on each dataset, and its scores over all pairs."""

    def show(label: str, values: np.ndarray) -> None:
        print(f"{label:<22}" + "".join(f"{value:>11.3f}" for value in values), flush=True)

    print(" " * 22 + "".join(f"{name:>11}" for name in methods))
    by_set: dict[str, list[np.ndarray]] = {}
    for name, frames, truth in pairs:
        flows = (method(frames[:, 0], frames[:, 1]) for method in methods.values())
        by_set.setdefault(name, []).append(np.array([pair_scores(f, truth) for f in flows]).T)
        show(f"{name} {len(by_set[name])}", by_set[name][-1][0])
    print()
    for name, rows in by_set.items():
        show(name, np.mean(rows, 0)[0])
    errors, shares = np.stack([row for rows in by_set.values() for row in rows], 1)
    show("mean EPE", errors.mean(0))
    show("median EPE", np.median(errors, 0))
    show("% off by over 1 px", 100 * shares.mean(0))
    show("pairs better than DIS", (errors < errors[:, [[*methods].index("DIS")]]).sum(0))
    print()


def score_confidence(estimator: FlowEstimator, pairs: Iterable[Pair]) -> None:
    """Print the EPE without the least confident fifth of the pixels: of each pair, and of all."""
    errors, expected = [], []
    for _, frames, truth in pairs:
        flow, expected_error = estimator.with_confidence(frames[:, 0], frames[:, 1])
        error = np.linalg.norm(flow - truth, axis=0)
        errors.append(error[np.isfinite(error)])
        expected.append(expected_error[np.isfinite(error)])

    def kept_epe(error: np.ndarray, ranking: np.ndarray) -> float:
        return float(error[ranking.argsort()[: len(error) * 4 // 5]].mean(dtype=np.float64))

    for label, groups in (
        ("each pair", [*zip(errors, expected, strict=True)]),
        ("all pixels pooled", [(np.concatenate(errors), np.concatenate(expected))]),
    ):
        rows = [(e.mean(), x.mean(), kept_epe(e, x), kept_epe(e, e)) for e, x in groups]
        epe, predicted, kept, best = np.mean(rows, 0)
        print(
            f"{label}: EPE {epe:.3f} (expected {predicted:.3f}); without the least confident "
            f"fifth {kept:.3f}; without the worst fifth {best:.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--footage", type=Path, help="labelled pairs from real video")
    parser.add_argument("--weights", type=Path, help="TinyFlow's weights; by default its own")
    parser.add_argument("--raft", type=Path, help="RAFTSmall's weights; without them it is skipped")
    options = parser.parse_args()
    ours = FlowEstimator(**{"weights": options.weights} if options.weights else {})
    methods: dict[str, Method] = {
        "TinyFlow": ours.estimate,
        "its scenes": FlowEstimator(pretrained_name="scenes").estimate,
        "DIS": dis,
        **({"RAFTSmall": FlowEstimator(weights=options.raft).estimate} if options.raft else {}),
        "zero flow": lambda first, _: np.zeros_like(first[:2]),
    }
    compare(methods, real_pairs(options.folder))
    if options.footage:
        compare(methods, footage_pairs(options.footage))
    score_confidence(ours, real_pairs(options.folder))


if __name__ == "__main__":
    main()
