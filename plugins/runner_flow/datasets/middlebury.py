"""The Middlebury flow benchmark (Baker et al., IJCV 2011)."""

from pathlib import Path
from typing import Any

from runner_flow.datasets.listing import existing, whole_pairs
from runner_flow.datasets.pairs import TRAINING, Pair, PairFiles, Replicates
from runner_flow.datasets.roots import find_root, list_folder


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
        sought = "other-data/<scene>/frame10.png with other-gt-flow/<scene>/flow10.flo"
        inner = ("other-data", "other-gt-flow")
        root = find_root(Path(root), lambda folder: (folder / inner[0]).is_dir(), sought, (), inner)
        frames, flows = (root / name for name in inner)
        pairs = (
            Pair(frames / s / "frame10.png", frames / s / "frame11.png", flows / s / "flow10.flo")
            for s in list_folder(flows)
            if (flows / s).is_dir()
        )
        super().__init__(
            whole_pairs(existing(pairs), sought, root), replicates, slot, **augmentation
        )
