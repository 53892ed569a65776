"""MPI-Sintel (Butler, Wulff, Stanley and Black, ECCV 2012)."""

import re
from pathlib import Path
from typing import Literal

from runner import UserError
from runner_flow.datasets.pairs import TRAINING, Pair, PairFiles, Replicates, warn_of_incomplete
from runner_flow.datasets.roots import find_root, names_in

DEFAULT_ROOT = Path("MPI-Sintel/flow/training")
_FOLDERS = ("clean", "final", "albedo", "flow", "flow_viz", "occlusions", "invalid")


class MpiSintel(PairFiles):
    """One pass of MPI-Sintel.

    Args:
        root: The `training` folder, or the unlabelled `test` one.
        dstype: The rendering pass.
    """

    def __init__(
        self,
        root: Path = DEFAULT_ROOT,
        dstype: Literal["clean", "final", "albedo"] = "clean",
        replicates: Replicates = 1,
        slot: str = TRAINING,
    ) -> None:
        sought = f"{dstype}/<scene>/frame_0001.png"
        root = find_root(
            Path(root),
            lambda folder: (folder / dstype).is_dir(),
            sought,
            usual=("training", "flow/training"),
            inner=_FOLDERS,
            advice=f"a plain folder of frames needs --{slot} ImagesFromFolder",
        )
        pairs = _list_pairs(root, dstype)
        if not pairs:
            flow = " with flow/<scene>/frame_0001.flo" * (root / "flow").is_dir()
            raise UserError(f"found no pair of frames like {sought}{flow} in {root}", "root")
        super().__init__(pairs, replicates, slot)


class MpiSintelClean(MpiSintel):
    """MPI-Sintel's clean pass."""

    def __init__(
        self, root: Path = DEFAULT_ROOT, replicates: Replicates = 1, slot: str = TRAINING
    ) -> None:
        super().__init__(root, "clean", replicates, slot)


class MpiSintelFinal(MpiSintel):
    """MPI-Sintel's final pass, which adds blur and fog."""

    def __init__(
        self, root: Path = DEFAULT_ROOT, replicates: Replicates = 1, slot: str = TRAINING
    ) -> None:
        super().__init__(root, "final", replicates, slot)


def _list_pairs(root: Path, dstype: str) -> list[Pair]:
    labelled = (root / "flow").is_dir()
    pairs, missing = [], []
    for scene in names_in(root / dstype):
        frames = _by_number(root / dstype / scene, "png")
        flows = _by_number(root / "flow" / scene, "flo")
        starts = {(prefix, n) for prefix, n in frames if (prefix, n + 1) in frames}
        for prefix, number in sorted(starts | (flows.keys() if frames else set())):
            this, following = (prefix, number), (prefix, number + 1)
            if this not in starts:
                missing.append(
                    root / dstype / scene / f"{prefix}{number + (this in frames):04d}.png"
                )
            elif labelled and this not in flows:
                missing.append(root / "flow" / scene / f"{prefix}{number:04d}.flo")
            else:
                pairs.append(Pair(frames[this], frames[following], flows.get(this)))
    if pairs:
        warn_of_incomplete(missing)
    return pairs


def _by_number(folder: Path, extension: str) -> dict[tuple[str, int], Path]:
    # Any prefix, as in flownet2-pytorch: people lay their own data out like Sintel's.
    pattern = re.compile(rf"(.*?)(\d+)\.{extension}", re.IGNORECASE)
    matches = filter(None, map(pattern.fullmatch, names_in(folder)))
    return {(match[1], int(match[2])): folder / match[0] for match in matches}
