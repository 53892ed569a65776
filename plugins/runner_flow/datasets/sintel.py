"""MPI-Sintel (Butler, Wulff, Stanley and Black, ECCV 2012)."""

import re
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from runner import UserError, list_folder
from runner_flow.datasets import sintel_splits as splits
from runner_flow.datasets.pairs import (
    TRAINING,
    Pair,
    PairFiles,
    Replicates,
    check_same_size,
    warn_incomplete_pairs,
)
from runner_flow.datasets.roots import find_root
from runner_flow.formats import read_frame

DEFAULT_ROOT = Path("MPI-Sintel/flow/training")
_FOLDERS = ("clean", "final", "albedo", "flow", "flow_viz", "occlusions", "invalid")


class MpiSintel(PairFiles):
    """One pass of MPI-Sintel.

    Args:
        root: The `training` folder, or the unlabelled `test` one.
        dstype: The rendering pass (a version of the frames); both is clean and then final.
        split: A published train/validation split. Training uses its training part; validation and
            inference use the rest.
    """

    submission_length = 2 * splits.TEST_PAIRS

    def __init__(
        self,
        root: Path = DEFAULT_ROOT,
        dstype: Literal["clean", "final", "albedo", "both"] = "clean",
        replicates: Replicates = 1,
        slot: str = TRAINING,
        split: splits.Split = "all",
        **augmentation: Any,
    ) -> None:
        passes, is_training = (
            ("clean", "final") if dstype == "both" else (dstype,),
            slot == TRAINING,
        )
        expected = " and ".join(f"{name}/<scene>/frame_0001.png" for name in passes)
        root = find_root(
            Path(root),
            lambda folder: all((folder / name).is_dir() for name in passes),
            expected,
            usual=("training", "flow/training"),
            inner=_FOLDERS,
            advice=f"a plain folder of frames needs --{slot} ImagesFromFolder",
        )
        listed = [pair for name in passes for pair in _list_pairs(root, name)]
        if not listed:
            if (root / "flow").is_dir():
                expected += " with flow/<scene>/frame_0001.flo"
            raise UserError(f"found no pair of frames like {expected} in {root}", "root")
        pairs = [
            pair
            for pair in listed
            if splits.is_in(split, is_training, *_scene_and_number(pair.first))
        ]
        if not pairs:
            part = "training" if is_training else "validation"
            raise UserError(f"none of the {len(listed):,} pairs is in its {part} part", "split")
        super().__init__(pairs, replicates, slot, **augmentation)
        positions = [_scene_and_number(pair.first) for pair in pairs]
        self.covers = tuple(dict.fromkeys(splits.label_of(*position) for position in positions))
        if any(
            scene in splits.PAIRS for scene, _ in positions
        ):  # Other scene names mean the user's own data in Sintel's layout.
            self.whole_length = len(passes) * splits.length_of(split, is_training)

    def read_extras(self, pair: Pair, flow: Tensor) -> dict[str, Tensor]:
        path = pair.first.parents[2] / "occlusions" / pair.first.parent.name / pair.first.name
        if not path.is_file():
            return {}
        occluded = torch.from_numpy(read_frame(path)[0]) > 0
        check_same_size(pair.first, flow.shape[1:], path, occluded.shape)
        height, width = occluded.shape
        x, y = flow[0] + torch.arange(width), flow[1] + torch.arange(height)[:, None]
        return {"occluded": occluded | (x < 0) | (x > width - 1) | (y < 0) | (y > height - 1)}

    def submission_name(self, index: int) -> Path:
        first = self.frame_paths(index)[0]
        scene, number = _scene_and_number(first)
        return Path(first.parents[1].name, scene, f"frame{number:04d}.flo")


class MpiSintelClean(MpiSintel):
    """MPI-Sintel's clean pass."""

    def __init__(
        self,
        root: Path = DEFAULT_ROOT,
        replicates: Replicates = 1,
        slot: str = TRAINING,
        **others: Any,
    ) -> None:
        super().__init__(root, "clean", replicates, slot, **others)


class MpiSintelFinal(MpiSintel):
    """MPI-Sintel's final pass, which adds blur and fog."""

    def __init__(
        self,
        root: Path = DEFAULT_ROOT,
        replicates: Replicates = 1,
        slot: str = TRAINING,
        **others: Any,
    ) -> None:
        super().__init__(root, "final", replicates, slot, **others)


def _scene_and_number(frame: Path) -> tuple[str, int]:
    """Return a frame's scene and number."""
    return frame.parent.name, int(re.findall(r"\d+", frame.stem)[-1])


def _list_pairs(root: Path, dstype: str) -> list[Pair]:
    labelled = (root / "flow").is_dir()
    pairs, missing = [], []
    for scene in list_folder(root / dstype):
        frames = _by_number(root / dstype / scene, "png")
        flows = _by_number(root / "flow" / scene, "flo")
        starts = {(prefix, n) for prefix, n in frames if (prefix, n + 1) in frames}
        for prefix, number in sorted(starts | (flows.keys() if frames else set())):
            this, following = (prefix, number), (prefix, number + 1)
            if this not in starts:
                absent = number + 1 if this in frames else number
                missing.append(root / dstype / scene / f"{prefix}{absent:04d}.png")
            elif labelled and this not in flows:
                missing.append(root / "flow" / scene / f"{prefix}{number:04d}.flo")
            else:
                pairs.append(Pair(frames[this], frames[following], flows.get(this)))
    if pairs:
        warn_incomplete_pairs(missing)
    return pairs


def _by_number(folder: Path, extension: str) -> dict[tuple[str, int], Path]:
    # Any prefix is accepted, as in flownet2-pytorch: people lay their own data out like Sintel's.
    pattern = re.compile(rf"(.*?)(\d+)\.{extension}", re.IGNORECASE)
    matches = filter(None, map(pattern.fullmatch, list_folder(folder)))
    return {(match[1], int(match[2])): folder / match[0] for match in matches}
