"""ChairsSDHom (Ilg et al., CVPR 2017)."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from runner import notice
from runner_flow.datasets.listing import NumberedFiles, check_exist, complete_pairs
from runner_flow.datasets.pairs import TRAINING, Pair, PairFiles, Replicates
from runner_flow.datasets.roots import find_root
from runner_flow.formats import read_flow, read_frame
from runner_flow.ops import warp

_PAIRS_TRIED = 16


class ChairsSDHomTrain(PairFiles):
    """ChairsSDHom's training set: chairs with small motion on plain backgrounds.

    Args:
        root: The `data` folder.
        upside_down: Whether the flow's rows are stored from the bottom up, as in some copies that
            were converted to .flo. By default this is detected by warping.
    """

    _part: ClassVar[str] = "train"

    def __init__(
        self,
        root: Path = Path("ChairsSDHom/data"),
        upside_down: bool | None = None,
        replicates: Replicates = 1,
        slot: str = TRAINING,
        **augmentation: Any,
    ) -> None:
        expected = f"{self._part}/t0/00000.png with t1/ and flow/"
        root = find_root(
            Path(root),
            lambda folder: (folder / self._part / "t0").is_dir(),
            expected,
            usual=("data", "ChairsSDHom/data"),
            inner=("train", "test"),
        )
        part = root / self._part
        frames, released, converted = (
            NumberedFiles(part / folder, rf"(\d+)\.{extension}")
            for folder, extension in (("t0", "png"), ("flow", "pfm"), ("flow", "flo"))
        )
        flows = released if len(released) >= len(converted) else converted
        listed = (
            Pair(frames[number], part / "t1" / frames[number].name, flows[number])
            for number in sorted({*frames, *flows})
        )
        pairs = complete_pairs(check_exist(listed), expected, root)
        super().__init__(pairs, replicates, slot, **augmentation)
        self.covers = (f"ChairsSDHom/{self._part}",)
        if upside_down is None:
            upside_down = flows is converted and _fits_better_flipped(pairs)
        self._upside_down = upside_down

    def read_truth(self, path: Path) -> np.ndarray:
        flow = super().read_truth(path)
        return flow[:, ::-1].copy() if self._upside_down else flow


class ChairsSDHomTest(ChairsSDHomTrain):
    """ChairsSDHom's test set: chairs with small motion on plain backgrounds."""

    _part = "test"


def _fits_better_flipped(pairs: list[Pair]) -> bool:
    """Return whether flipping the flow vertically lowers the warping error of the first pairs."""
    errors = torch.zeros(2)
    for first, second, truth in pairs[:_PAIRS_TRIED]:
        assert truth
        one, two = (torch.from_numpy(read_frame(path))[None] for path in (first, second))
        flow = torch.from_numpy(read_flow(truth)).nan_to_num()[None]
        # A size mismatch is skipped here, because the dataset reports it later.
        if one.shape == two.shape and one.shape[2:] == flow.shape[2:]:
            errors += torch.stack([(warp(two, f) - one).abs().mean() for f in (flow, flow.flip(2))])
    if is_flipped := bool(errors[1] < errors[0]):
        notice("These .flo files fit their frames better upside down, and are read that way")
    return is_flipped
