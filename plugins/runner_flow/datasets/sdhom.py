"""ChairsSDHom (Ilg et al., CVPR 2017)."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from runner import notice
from runner_flow.datasets.listing import complete, numbered
from runner_flow.datasets.pairs import TRAINING, Pair, PairFiles, Replicates
from runner_flow.datasets.roots import find_root
from runner_flow.formats import read_flow, read_frame
from runner_flow.ops import warp

_PAIRS_TRIED = 16


class ChairsSDHomTrain(PairFiles):
    """Chairs with small motion on plain backgrounds: the training part.

    Args:
        root: The `data` folder.
        upside_down: Whether the flow's rows are stored from the bottom up, as in some copies
            that were converted to .flo. By default warping tells.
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
        sought = f"{self._part}/t0/00000.png with t1/ and flow/"
        root = find_root(
            Path(root),
            lambda folder: (folder / self._part / "t0").is_dir(),
            sought,
            usual=("data", "ChairsSDHom/data"),
            inner=("train", "test"),
        )
        part = root / self._part
        flows = numbered(part / "flow", r"(\d+)\.flo") | numbered(part / "flow", r"(\d+)\.pfm")
        names = [(f"{flow.stem}.png", flow) for _, flow in sorted(flows.items())]
        pairs = complete(
            (Pair(part / "t0" / n, part / "t1" / n, f) for n, f in names), sought, root
        )
        super().__init__(pairs, replicates, slot, **augmentation)
        self.covers = (f"ChairsSDHom/{self._part}",)
        self._are_all_flipped = upside_down
        self._is_flo_flipped = upside_down is None and _fits_better_flipped(pairs)

    def read_truth(self, path: Path) -> np.ndarray:
        flow = super().read_truth(path)
        is_flipped = self._are_all_flipped or (self._is_flo_flipped and path.suffix == ".flo")
        return flow[:, ::-1].copy() if is_flipped else flow


class ChairsSDHomTest(ChairsSDHomTrain):
    """Chairs with small motion on plain backgrounds: the test part."""

    _part = "test"


def _fits_better_flipped(pairs: list[Pair]) -> bool:
    errors = torch.zeros(2)
    converted = [pair for pair in pairs if pair.flow and pair.flow.suffix == ".flo"]
    for first, second, truth in converted[:_PAIRS_TRIED]:
        assert truth
        one, two = (torch.from_numpy(read_frame(path))[None] for path in (first, second))
        flow = torch.from_numpy(read_flow(truth)).nan_to_num()[None]
        if one.shape == two.shape and one.shape[2:] == flow.shape[2:]:  # else refused later
            errors += torch.stack([(warp(two, f) - one).abs().mean() for f in (flow, flow.flip(2))])
    if is_flipped := bool(errors[1] < errors[0]):
        notice("These .flo files fit their frames better upside down, and are read that way")
    return is_flipped
