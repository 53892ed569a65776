"""FlyingThings3D (Mayer et al., CVPR 2016), in any of its three layouts."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from runner_flow.datasets.listing import (
    STEPS,
    Cameras,
    Directions,
    each_camera,
    found,
    neighbours,
    numbered,
)
from runner_flow.datasets.pairs import TRAINING, Pair, PairFiles, Replicates
from runner_flow.datasets.roots import find_root, names_in

_FRAME, _FLOW = r"(\d+)\.(?:png|webp)", r"\D*(\d+)(?:_[LR])?\.(?:pfm|flo)"
_TOWARDS = {1: "into_future", -1: "into_past"}
_FLOW_FOLDERS = ("optical_flow", "optical_flow_flo_format")  # the second is flownet2-pytorch's
_SUBSET_FOLDERS = {"train": "train", "test": "val"}
#: For each camera and direction of the full set.
_PAIRS = {"train": 20_151, "test": 3_933}
_LONGEST_FLOW = 1000


class FlyingThingsClean(PairFiles):
    """Rendered objects that fly through a scene, in the clean pass.

    Args:
        root: The folder with frames_cleanpass and optical_flow, or the subset's.
        split: By default train for training, and otherwise test.
        cameras: Which of the stereo cameras.
        directions: From each frame to the next, to the one before, or both.
    """

    _pass: ClassVar[str] = "clean"

    def __init__(
        self,
        root: Path = Path("FlyingThings3D"),
        split: Literal["train", "test"] | None = None,
        cameras: Cameras = "left",
        directions: Directions = "both",
        replicates: Replicates = 1,
        slot: str = TRAINING,
        **augmentation: Any,
    ) -> None:
        split = split or ("train" if slot == TRAINING else "test")
        sought = f"frames_{self._pass}pass/{split.upper()}/A/0000/left/0006.png with optical_flow/"
        sought += f", or the subset's {_SUBSET_FOLDERS[split]}/image_clean/" * (
            self._pass == "clean"
        )
        root = find_root(
            Path(root),
            lambda folder: any(map(Path.is_dir, self._frame_folders(folder, split))),
            sought,
            inner=(*_FLOW_FOLDERS, "frames_cleanpass", "frames_finalpass", "train", "val"),
        )
        frames = next(filter(Path.is_dir, self._frame_folders(root, split)))
        views = list(product(each_camera(cameras), STEPS[directions]))
        is_subset = frames.name.startswith("image_")
        pairs = (_subset if is_subset else _full)(frames, views)
        super().__init__(found(pairs, sought, root), replicates, slot, **augmentation)
        self.covers = (f"FlyingThings3D/{split}",)
        self.whole_length = None if is_subset else _PAIRS[split] * len(views)

    def read_truth(self, path: Path) -> np.ndarray:
        flow = super().read_truth(path)
        return np.where((np.abs(flow) < _LONGEST_FLOW).all(0), flow, np.nan)  # a renderer's faults

    def _frame_folders(self, root: Path, split: str) -> list[Path]:
        full = [root / f"frames_{self._pass}pass{end}" / split.upper() for end in ("", "_webp")]
        return [*full, root / _SUBSET_FOLDERS[split] / f"image_{self._pass}"]


class FlyingThingsFinal(FlyingThingsClean):
    """FlyingThings3D's final pass, which adds blur. The subset has none."""

    _pass = "final"


def _full(frames: Path, views: list[tuple[str, int]]) -> Iterator[Pair]:
    trees = [frames.parents[1] / name / frames.name for name in _FLOW_FOLDERS]
    flows = next(filter(Path.is_dir, trees), trees[0])
    for scene in (
        Path(group, name) for group in names_in(flows) for name in names_in(flows / group)
    ):
        for camera, step in views:
            truth = numbered(flows / scene / _TOWARDS[step] / camera, _FLOW)
            yield from neighbours(numbered(frames / scene / camera, _FRAME), truth, step)


def _subset(frames: Path, views: list[tuple[str, int]]) -> Iterator[Pair]:
    """Frames are numbered through all scenes: only a flow file tells that two belong together."""
    for camera, step in views:
        truth = numbered(frames.parent / "flow" / camera / _TOWARDS[step], _FLOW)
        yield from neighbours(numbered(frames / camera, _FRAME), truth, step)
