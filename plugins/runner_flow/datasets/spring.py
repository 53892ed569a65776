"""Spring (Mehl et al., CVPR 2023)."""

from itertools import product
from pathlib import Path
from typing import Any, Literal

from runner import list_folder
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

_DIRECTION_NAMES = {1: "FW", -1: "BW"}
_HELD_OUT = ("0045", "0047")
#: Pairs per camera and direction. The training set has 5,000 frames in 37 scenes.
_TEST_PAIRS, _TRAINING_PAIRS = 990, 4_963


class Spring(PairFiles):
    """Spring: an animated film at 1080×1920, with four ground-truth vectors per pixel.

    Args:
        root: The `train` folder, or the unlabelled `test` one.
        split: sea_raft holds scenes 0045 and 0047 out of training, and scores only those.
        cameras: Which stereo cameras to use.
        directions: Pair each frame with the next, with the previous, or with both.
    """

    truth_density = 2
    submission_length = 4 * _TEST_PAIRS

    def __init__(
        self,
        root: Path = Path("spring/train"),
        split: Literal["all", "sea_raft"] = "all",
        cameras: Cameras = "both",
        directions: Directions = "both",
        replicates: Replicates = 1,
        slot: str = TRAINING,
        **augmentation: Any,
    ) -> None:
        expected = "0001/frame_left/frame_left_0001.png"
        root = find_root(
            Path(root), lambda folder: any(folder.glob("*/frame_*/")), expected, usual=("train",)
        )
        labelled, is_training = any(root.glob("*/flow_*/")), slot == TRAINING
        scenes = [
            root / s for s in list_folder(root) if split == "all" or (s in _HELD_OUT) != is_training
        ]
        views = list(product(each_camera(cameras), STEPS[directions]))
        pairs = (pair for s in scenes for view in views for pair in _list_pairs(s, *view, labelled))
        if split != "all":
            expected += f", for the split {split},"
        super().__init__(complete_pairs(pairs, expected, root), replicates, slot, **augmentation)
        self.covers = tuple(f"Spring/{scene.name}" for scene in scenes if scene.is_dir())
        if split == "all":
            self.whole_length = len(views) * (_TRAINING_PAIRS if labelled else _TEST_PAIRS)

    def submission_name(self, index: int) -> Path:
        first, second = self.frame_paths(index)
        _, camera, number = first.stem.split("_")
        name = f"flow_{_DIRECTION_NAMES[int(second.stem.split('_')[2]) - int(number)]}_{camera}"
        return Path(first.parents[1].name, name, f"{name}_{number}.flo5")


def _list_pairs(scene: Path, camera: str, step: int, labelled: bool) -> Listing:
    name = f"flow_{_DIRECTION_NAMES[step]}_{camera}"
    flows = NumberedFiles(scene / name, rf"{name}_(\d+)\.flo5") if labelled else None
    return consecutive_pairs(
        NumberedFiles(scene / f"frame_{camera}", rf"frame_{camera}_(\d+)\.png"), flows, step
    )
