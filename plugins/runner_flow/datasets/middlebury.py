"""The Middlebury flow benchmark (Baker et al., IJCV 2011)."""

from pathlib import Path
from typing import Any

from runner import list_folder
from runner_flow.datasets.listing import check_exist, complete_pairs
from runner_flow.datasets.pairs import TRAINING, Pair, PairFiles, Replicates
from runner_flow.datasets.roots import find_root


class Middlebury(PairFiles):
    """The eight Middlebury pairs that have public ground truth.

    Args:
        root: The folder with other-data and other-gt-flow.
    """

    covers, whole_length = ("Middlebury",), 8

    def __init__(
        self,
        root: Path = Path("Middlebury"),
        replicates: Replicates = 1,
        slot: str = TRAINING,
        **augmentation: Any,
    ) -> None:
        expected = "other-data/<scene>/frame10.png with other-gt-flow/<scene>/flow10.flo"
        inner = ("other-data", "other-gt-flow")
        root = find_root(
            Path(root), lambda folder: (folder / inner[0]).is_dir(), expected, (), inner
        )
        frames, flows = (root / name for name in inner)
        pairs = (
            Pair(frames / s / "frame10.png", frames / s / "frame11.png", flows / s / "flow10.flo")
            for s in list_folder(flows)
            if (flows / s).is_dir()
        )
        super().__init__(
            complete_pairs(check_exist(pairs), expected, root), replicates, slot, **augmentation
        )
