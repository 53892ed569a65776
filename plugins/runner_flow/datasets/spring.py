"""Spring (Mehl et al., CVPR 2023)."""

from itertools import product
from pathlib import Path
from typing import Any, Literal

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

_TOWARDS = {1: "FW", -1: "BW"}
_HELD_OUT = ("0045", "0047")
#: For each camera and direction. The training set's are 5,000 frames in 37 scenes.
_TEST_PAIRS, _TRAINING_PAIRS = 990, 4_963


class Spring(PairFiles):
    """Scenes of an animated film at 1080×1920, with four samples of truth in each pixel.

    Args:
        root: The `train` folder, or the unlabelled `test` one.
        split: sea_raft holds scenes 0045 and 0047 out of training, and scores only those.
        cameras: Which of the stereo cameras.
        directions: From each frame to the next, to the one before, or both.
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
        sought = "0001/frame_left/frame_left_0001.png"
        root = find_root(
            Path(root), lambda folder: any(folder.glob("*/frame_*/")), sought, usual=("train",)
        )
        labelled, trains = any(root.glob("*/flow_*/")), slot == TRAINING
        scenes = [
            root / s for s in list_folder(root) if split == "all" or (s in _HELD_OUT) != trains
        ]
        views = list(product(each_camera(cameras), STEPS[directions]))
        pairs = (pair for s in scenes for view in views for pair in _list(s, *view, labelled))
        sought += f", for the split {split}," * (split != "all")
        super().__init__(whole_pairs(pairs, sought, root), replicates, slot, **augmentation)
        self.covers = tuple(f"Spring/{scene.name}" for scene in scenes if scene.is_dir())
        if split == "all":
            self.whole_length = len(views) * (_TRAINING_PAIRS if labelled else _TEST_PAIRS)

    def submission_name(self, index: int) -> Path:
        first, second = self.frame_paths(index)
        _, camera, number = first.stem.split("_")
        name = f"flow_{_TOWARDS[int(second.stem.split('_')[2]) - int(number)]}_{camera}"
        return Path(first.parents[1].name, name, f"{name}_{number}.flo5")


def _list(scene: Path, camera: str, step: int, labelled: bool) -> Listing:
    name = f"flow_{_TOWARDS[step]}_{camera}"
    flows = Numbered(scene / name, rf"{name}_(\d+)\.flo5") if labelled else None
    return neighbours(
        Numbered(scene / f"frame_{camera}", rf"frame_{camera}_(\d+)\.png"), flows, step
    )
