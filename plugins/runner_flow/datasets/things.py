"""FlyingThings3D (Mayer et al., CVPR 2016), in any of its three layouts."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from runner import UserError, notice
from runner_flow.datasets.listing import (
    STEPS,
    Cameras,
    Directions,
    Listing,
    Numbered,
    each_camera,
    neighbours,
    whole_pairs,
)
from runner_flow.datasets.pairs import TRAINING, PairFiles, Replicates
from runner_flow.datasets.roots import find_root, list_folder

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
        is_subset = frames.name.startswith("image_")
        trees = [root / name / frames.name for name in _FLOW_FOLDERS]
        flows = frames.parent / "flow" if is_subset else next(filter(Path.is_dir, trees), trees[0])
        steps = _steps_in(flows, "*" if is_subset else "*/*", directions)
        views = list(product(each_camera(cameras), steps))
        pairs = (_subset if is_subset else _full)(frames, flows, views)
        super().__init__(whole_pairs(pairs, sought, root), replicates, slot, **augmentation)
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


def _steps_in(flows: Path, depth: str, directions: Directions) -> Sequence[int]:
    wanted = STEPS[directions]
    present = [step for step in _TOWARDS if any(flows.glob(f"{depth}/{_TOWARDS[step]}"))]
    if not present or {*wanted} <= {*present}:
        return wanted
    cause = f"{flows} has only {_TOWARDS[present[0]]}"
    if directions != "both":
        raise UserError(cause, parameter="directions")
    notice(f"{cause}, so that is the only direction")
    return present


def _full(frames: Path, flows: Path, views: list[tuple[str, int]]) -> Listing:
    for group in list_folder(frames):
        for scene, (camera, step) in product(list_folder(frames / group), views):
            truth = Numbered(flows / group / scene / _TOWARDS[step] / camera, _FLOW)
            shots = Numbered(frames / group / scene / camera, _FRAME)
            yield from neighbours(shots, truth, step, has_spare_flow=True)


def _subset(frames: Path, flows: Path, views: list[tuple[str, int]]) -> Listing:
    for camera, step in views:
        truth = Numbered(flows / camera / _TOWARDS[step], _FLOW)
        yield from neighbours(Numbered(frames / camera, _FRAME), truth, step, spans_scenes=True)
