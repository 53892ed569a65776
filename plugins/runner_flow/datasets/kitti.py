"""KITTI 2012 (Geiger, Lenz and Urtasun, CVPR 2012) and 2015 (Menze and Geiger, CVPR 2015)."""

from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from runner_flow.augmentation.photometric import grey as as_grey
from runner_flow.datasets.listing import NumberedFiles, check_exist, complete_pairs
from runner_flow.datasets.pairs import TRAINING, Pair, PairFiles, Replicates, check_same_size
from runner_flow.datasets.roots import find_root
from runner_flow.formats import read_flow

_FIRST_FRAME = r"(\d+)_10\.png"


class Kitti2015(PairFiles):
    """KITTI 2015: street scenes with moving cars, and sparse ground truth.

    Args:
        root: The `training` folder, or the unlabelled `testing` one.
        grey: Use grey frames: the grey camera's in 2012, and converted ones in 2015.
        truth: flow_occ has all measured pixels, as in published scores; flow_noc has only those
            that stay visible.
    """

    is_sparse = True
    _year: ClassVar[int] = 2015
    _cameras: ClassVar[tuple[str, str]] = ("image_2", "image_2")  # (colour, grey) folders
    _lengths: ClassVar[tuple[int, int]] = (200, 200)  # (training, testing) pairs
    _submission_folder: ClassVar[str] = "flow"

    def __init__(
        self,
        root: Path = Path("KITTI2015/training"),
        grey: bool = False,
        truth: Literal["flow_occ", "flow_noc"] = "flow_occ",
        replicates: Replicates = 1,
        slot: str = TRAINING,
        **augmentation: Any,
    ) -> None:
        camera = self._cameras[1 if grey else 0]
        expected = f"{camera}/000000_10.png and 000000_11.png"
        root = find_root(
            Path(root),
            lambda folder: (folder / camera).is_dir(),
            expected,
            usual=("training",),
            inner=(*self._cameras, "flow_occ", "flow_noc"),
        )
        labelled = any((root / name).is_dir() for name in ("flow_occ", "flow_noc"))
        flows, frames = (NumberedFiles(root / name, _FIRST_FRAME) for name in (truth, camera))
        pairs = (
            Pair(
                root / camera / name,
                root / camera / name.replace("_10.", "_11."),
                root / truth / name if labelled else None,
            )
            for name in sorted(path.name for path in (flows | frames).values())
        )
        if labelled:
            expected += f" with {truth}/"
        listed = complete_pairs(check_exist(pairs), expected, root)
        super().__init__(listed, replicates, slot, **augmentation)
        self.covers = (f"KITTI {self._year}",)
        self.whole_length = self._lengths[0 if labelled else 1]
        self.submission_length = self._lengths[1]
        self._converts_to_grey = grey and camera == self._cameras[0]

    def read_frames(self, pair: Pair) -> Tensor:
        frames = super().read_frames(pair)
        return as_grey(frames).repeat(3, 1, 1, 1) if self._converts_to_grey else frames

    def read_extras(self, pair: Pair, flow: Tensor) -> dict[str, Tensor]:
        assert pair.flow
        path = pair.flow.parents[1] / "flow_noc" / pair.flow.name
        if not path.is_file():
            return {}
        visible = torch.from_numpy(read_flow(path))
        check_same_size(pair.flow, flow.shape[1:], path, visible.shape[1:])
        return {"occluded": visible[0].isnan()}

    def submission_name(self, index: int) -> Path:
        """Return the path of a pair's flow in a submission to the benchmark."""
        return Path(self._submission_folder, self.frame_paths(index)[0].name)


class Kitti2012(Kitti2015):
    """KITTI 2012: street scenes in which only the camera moves, with sparse ground truth."""

    _year, _cameras, _lengths, _submission_folder = 2012, ("colored_0", "image_0"), (194, 195), ""

    def __init__(self, root: Path = Path("KITTI2012/training"), **others: Any) -> None:
        super().__init__(root, **others)
