"""FlyingThings3D (Mayer et al., CVPR 2016): in the full, subset or flownet2-pytorch layout."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from runner import UserError, list_folder, notice
from runner_flow.datasets.listing import (
    STEPS,
    Cameras,
    Directions,
    Listing,
    NumberedFiles,
    complete_pairs,
    consecutive_pairs,
    each_camera,
)
from runner_flow.datasets.pairs import TRAINING, PairFiles, Replicates
from runner_flow.datasets.roots import find_root

_FRAME, _FLOW = r"(\d+)\.(?:png|webp)", r"\D*(\d+)(?:_[LR])?\.(?:pfm|flo)"
_DIRECTION_NAMES = {1: "into_future", -1: "into_past"}
_FLOW_FOLDERS = ("optical_flow", "optical_flow_flo_format")  # the second is flownet2-pytorch's
_SUBSET_FOLDERS = {"train": "train", "test": "val"}
#: Pairs per camera and direction in the full dataset.
_PAIRS = {"train": 20_151, "test": 3_933}
#: Larger components are rendering errors, and are marked as unknown.
_MAX_FLOW = 1000


class FlyingThingsClean(PairFiles):
    """FlyingThings3D's clean pass: rendered objects that fly through a scene.

    Args:
        root: The folder with frames_cleanpass and optical_flow, or the root of the subset.
        split: By default train for training, and otherwise test.
        cameras: Which stereo cameras to use.
        directions: Pair each frame with the next, with the previous, or with both.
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
        expected = (
            f"frames_{self._pass}pass/{split.upper()}/A/0000/left/0006.png with optical_flow/"
        )
        if self._pass == "clean":
            expected += f", or the subset's {_SUBSET_FOLDERS[split]}/image_clean/"
        root = find_root(
            Path(root),
            lambda folder: any(map(Path.is_dir, self._frame_folders(folder, split))),
            expected,
            inner=(*_FLOW_FOLDERS, "frames_cleanpass", "frames_finalpass", "train", "val"),
        )
        frames = next(filter(Path.is_dir, self._frame_folders(root, split)))
        is_subset = frames.name.startswith("image_")
        trees = [root / name / frames.name for name in _FLOW_FOLDERS]
        flows = frames.parent / "flow" if is_subset else next(filter(Path.is_dir, trees), trees[0])
        steps = _available_steps(flows, "*" if is_subset else "*/*", directions)
        views = list(product(each_camera(cameras), steps))
        list_pairs = _list_subset if is_subset else _list_full
        pairs = list_pairs(frames, flows, views)
        super().__init__(complete_pairs(pairs, expected, root), replicates, slot, **augmentation)
        self.covers = (f"FlyingThings3D/{split}",)
        self.whole_length = None if is_subset else _PAIRS[split] * len(views)

    def read_truth(self, path: Path) -> np.ndarray:
        flow = super().read_truth(path)
        return np.where((np.abs(flow) < _MAX_FLOW).all(0), flow, np.nan)

    def _frame_folders(self, root: Path, split: str) -> list[Path]:
        full = [root / f"frames_{self._pass}pass{end}" / split.upper() for end in ("", "_webp")]
        return [*full, root / _SUBSET_FOLDERS[split] / f"image_{self._pass}"]


class FlyingThingsFinal(FlyingThingsClean):
    """FlyingThings3D's final pass, which adds blur. The subset has no final pass."""

    _pass = "final"


def _available_steps(flows: Path, depth: str, directions: Directions) -> Sequence[int]:
    """Return those of the requested directions that have flow files: 1 forward, -1 backward."""
    wanted = STEPS[directions]
    present = [
        step for step in _DIRECTION_NAMES if any(flows.glob(f"{depth}/{_DIRECTION_NAMES[step]}"))
    ]
    if not present or {*wanted} <= {*present}:
        return wanted
    cause = f"{flows} has only {_DIRECTION_NAMES[present[0]]}"
    if directions != "both":
        raise UserError(cause, parameter="directions")
    notice(f"{cause}, so that is the only direction")
    return present


def _list_full(frames: Path, flows: Path, views: list[tuple[str, int]]) -> Listing:
    for group in list_folder(frames):
        for scene, (camera, step) in product(list_folder(frames / group), views):
            truth = NumberedFiles(flows / group / scene / _DIRECTION_NAMES[step] / camera, _FLOW)
            images = NumberedFiles(frames / group / scene / camera, _FRAME)
            yield from consecutive_pairs(images, truth, step, has_spare_flow=True)


def _list_subset(frames: Path, flows: Path, views: list[tuple[str, int]]) -> Listing:
    for camera, step in views:
        truth = NumberedFiles(flows / camera / _DIRECTION_NAMES[step], _FLOW)
        yield from consecutive_pairs(
            NumberedFiles(frames / camera, _FRAME), truth, step, spans_scenes=True
        )
