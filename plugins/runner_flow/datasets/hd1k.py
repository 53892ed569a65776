"""HD1K (Kondermann et al., CVPR Workshops 2016)."""

from pathlib import Path
from typing import Any

from runner import list_folder
from runner_flow.datasets.listing import NumberedFiles, complete_pairs, consecutive_pairs
from runner_flow.datasets.pairs import TRAINING, PairFiles, Replicates
from runner_flow.datasets.roots import find_root


class HD1K(PairFiles):
    """HD1K: grey driving sequences at 1080×2560, with sparse ground truth.

    Args:
        root: The folder with hd1k_input and hd1k_flow_gt.
    """

    is_sparse = True
    covers, whole_length = ("HD1K",), 1_047

    def __init__(
        self,
        root: Path = Path("HD1K"),
        replicates: Replicates = 1,
        slot: str = TRAINING,
        **augmentation: Any,
    ) -> None:
        expected = "hd1k_input/image_2/000000_0010.png with hd1k_flow_gt/flow_occ/"
        inner = ("hd1k_input", "hd1k_flow_gt")
        root = find_root(
            Path(root), lambda folder: (folder / inner[0]).is_dir(), expected, (), inner
        )
        frames, flows = root / "hd1k_input/image_2", root / "hd1k_flow_gt/flow_occ"
        frame_names, flow_names = list_folder(frames), list_folder(flows)
        sequences = dict.fromkeys(name.partition("_")[0] for name in frame_names)
        patterns = [rf"{sequence}_(\d+)\.png" for sequence in sequences if sequence.isdecimal()]
        pairs = (
            pair
            for p in patterns
            for pair in consecutive_pairs(
                NumberedFiles(frames, p, frame_names),
                NumberedFiles(flows, p, flow_names),
                has_spare_flow=True,
            )
        )
        super().__init__(complete_pairs(pairs, expected, root), replicates, slot, **augmentation)
